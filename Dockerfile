# An image for `fraudflow serve`. docs/serving.md shows how to build and run it.
FROM python:3.11-slim

# Further libraries, such as torch for the transformers, or s3fs for a history on S3.
ARG EXTRA_PACKAGES=""
ENV PIP_NO_CACHE_DIR=1 FRAUDFLOW_HOME=/data NUMBA_CACHE_DIR=/data/numba
WORKDIR /src

COPY constraints.txt deployments/serve-requirements.txt ./
RUN pip install --constraint constraints.txt --requirement serve-requirements.txt $EXTRA_PACKAGES
COPY . .
RUN pip install --no-deps .

RUN useradd --uid 10001 --create-home fraudflow && install -d -o fraudflow -m 700 /data
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=5m CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health/ready')"]
ENTRYPOINT ["fraudflow", "serve", "--host", "0.0.0.0"]
