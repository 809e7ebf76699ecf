"""A Prefect server for one command: in memory, with no UI, on a socket that it inherits."""

import asyncio
import gc
import socket
import sys

_USED_PREFIXES = ("/admin", "/csrf-token", "/flows", "/flow_runs", "/events", "/artifacts")


async def serve_api(listener: socket.socket) -> None:
    import uvicorn
    from prefect.server.api import server
    from prefect.server.database import provide_database_interface
    from sqlalchemy.schema import CreateIndex, CreateTable

    # An empty database needs its tables, not seconds of migrations.
    database = provide_database_interface()
    async with (await database.engine()).begin() as connection:
        for table in database.Base.metadata.tables.values():
            await connection.execute(CreateTable(table))
            for index in table.indexes:
                if index.unique:  # Upserts need these. The others only speed up large tables.
                    await connection.execute(CreateIndex(index, if_not_exists=True))
    # FastAPI builds a router's routes when a request first reaches it, which takes most of a second
    # for all of them. With the used ones first, the others are never built.
    routers = sorted(server.API_ROUTERS, key=lambda router: router.prefix not in _USED_PREFIXES)
    vars(server)["API_ROUTERS"] = tuple(routers)
    app = server.create_app(ephemeral=True, webserver_only=True)
    gc.freeze()
    gc.enable()
    await uvicorn.Server(uvicorn.Config(app, log_level="warning")).serve([listener])


if __name__ == "__main__":
    gc.disable()  # Start-up makes many objects and no garbage.
    asyncio.run(serve_api(socket.socket(fileno=int(sys.argv[1]))))
