"""Runs one workload with psycopg 3, and prints the pid of the backend that served it.

Usage: psycopg_workloads.py PORT USER WORKLOAD autocommit|transaction COUNT SQL...

A statement's one parameter is written `$1`, and takes the numbers from 1 to COUNT.
"""

import sys
from collections.abc import Callable
from functools import partial

import psycopg
from psycopg.rows import TupleRow

Connection = psycopg.Connection[TupleRow]


def pipelines(connection: Connection, count: int, statements: list[str]) -> None:
    """Sends all the statements in each pipeline, and then its commit if one is needed."""
    for _ in range(count):
        with connection.pipeline():
            for sql in statements:
                connection.execute(sql)
            if not connection.autocommit:
                connection.commit()


def batch(connection: Connection, count: int, statements: list[str]) -> None:
    """Runs each statement in one call of `executemany`."""
    for sql in statements:
        connection.cursor().executemany(sql, [(number,) for number in range(1, count + 1)])


def in_turns(
    connection: Connection,
    count: int,
    statements: list[str],
    *,
    cursor_type: type[psycopg.Cursor[TupleRow]],
    prepare: bool,
) -> None:
    """Runs the statements in turns, each in a round trip of its own."""
    cursor = cursor_type(connection)
    for number in range(1, count + 1):
        for sql in statements:
            cursor.execute(sql, (number,), prepare=prepare)


WORKLOADS: dict[str, Callable[[Connection, int, list[str]], None]] = {
    "pipelines": pipelines,
    "batch": batch,
    # This cursor writes the parameter into the text, and so needs no extended protocol.
    "simple": partial(in_turns, cursor_type=psycopg.ClientCursor, prepare=False),
    "unnamed": partial(in_turns, cursor_type=psycopg.Cursor, prepare=False),
    "named": partial(in_turns, cursor_type=psycopg.Cursor, prepare=True),
}


def main() -> None:
    """Runs the workload that the arguments describe."""
    port, user, workload, commits, count, *statements = sys.argv[1:]
    address = f"host=127.0.0.1 port={port} user={user} dbname=postgres"
    with psycopg.connect(address, autocommit=commits == "autocommit") as connection:
        WORKLOADS[workload](connection, int(count), [sql.replace("$1", "%s") for sql in statements])
        print(connection.info.backend_pid)


if __name__ == "__main__":
    main()
