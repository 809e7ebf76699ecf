"""Runs `prefect server start`, with the submission of a run waiting for SQLite's write lock.

Prefect submits in a deferred transaction, which fails at once with 503 if another connection is
writing. Its Python client retries, but its UI does not. An immediate transaction waits instead.
"""

import runpy
import sys
from contextvars import ContextVar
from typing import Any

_IS_SUBMISSION = ContextVar("is_submission", default=False)


def use_immediate_submissions() -> None:
    from prefect.server.api import server
    from prefect.server.database.configurations import AioSqliteConfiguration

    create_app, begin_transaction = server.create_app, AioSqliteConfiguration.begin_transaction

    def create_marking_app(**options: Any) -> Any:
        app = create_app(**options)

        async def handle_request(scope: Any, receive: Any, send: Any) -> None:
            token = _IS_SUBMISSION.set(scope.get("path", "").endswith("/create_flow_run"))
            try:
                await app(scope, receive, send)
            finally:
                _IS_SUBMISSION.reset(token)

        return handle_request

    def begin_immediately(self: Any, session: Any, with_for_update: bool = False) -> Any:
        return begin_transaction(self, session, with_for_update or _IS_SUBMISSION.get())

    vars(server)["create_app"] = create_marking_app
    AioSqliteConfiguration.begin_transaction = begin_immediately  # type: ignore[method-assign]


if __name__ == "__main__":
    use_immediate_submissions()
    sys.argv = sys.argv[1:]
    runpy.run_module(sys.argv[0], run_name="__main__")
