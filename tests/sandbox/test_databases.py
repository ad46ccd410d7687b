"""A script that is started again reads from a database server and does not change it."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from stepwatch.sandbox.sql import Session
from support.workspace import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="starts servers as another user")

READING = [
    "select replace(name, 'a', 'b'), count(*) load from samples where note = 'to drop' for update",
    "-- the data\n /* all\n of it */ (SELECT 1) UNION (SELECT 2);",
    "WITH recent AS (SELECT * FROM samples) SELECT (update_time), (created) FROM recent",
    "COPY (SELECT * FROM samples) TO STDOUT WITH CSV",
    "CREATE TEMP TABLE chosen AS SELECT * FROM samples",
    "CREATE TEMPORARY TABLE IF NOT EXISTS ids (id int); INSERT INTO ids VALUES (1); COPY ids FROM STDIN",
    "PREPARE by_id (int) AS SELECT * FROM samples WHERE id = $1; EXECUTE by_id(3)",
    "SELECT id FROM samples WHERE caption <> 'sale; (delete from stock)' -- it's all",
    "SELECT count(*) INTO @size FROM samples",
    "SET NAMES utf8mb4",
    "show standard_conforming_strings",
]
WRITING = [
    "DROP TABLE IF EXISTS results",
    "/* select */ delete from results",
    "SET foreign_key_checks = 0; -- all\n TRUNCATE results",
    "WITH old AS (DELETE FROM results RETURNING *) SELECT count(*) FROM old",
    "WITH best AS (SELECT 1) UPDATE results r SET score = 0",
    "EXPLAIN ANALYZE DELETE FROM results",
    "COPY results FROM STDIN",
    "/* clear */ delete from results where s in /* all */ (select s from results)",
    "SELECT * INTO best FROM samples",
    "WITH best AS (SELECT 1) INSERT INTO temp SELECT * FROM best",
    "CREATE TEMP TABLE results (id int) ON COMMIT DROP; COMMIT; INSERT INTO results VALUES (1)",
    "CREATE TEMP TABLE _results (id int); INSERT INTO results VALUES (1)",
    "SELECT 1; CALL reset_results()",
    "CREATE TEMP TABLE ids (id int); INSERT INTO ids.results VALUES (1)",
    "CREATE TEMP TABLE old AS WITH gone AS (DELETE FROM results RETURNING *) SELECT * FROM gone",
    "PREPARE clear AS DELETE FROM results",
    "PREPARE clear FROM 'DELETE FROM results'",
    "EXECUTE clear",
    "/*!40000 DROP DATABASE lab */",
    "CALL reset_results()",
    "REPLACE INTO results VALUES (1)",
]
SQL = """
    connection = {}
    cursor = connection.cursor()
    cursor.execute("DROP TABLE IF EXISTS results")
    cursor.execute("CREATE TABLE results (score int)")
    cursor.executemany("INSERT INTO results VALUES (%s)", [(score,), (score + 1,)])
    connection.commit()
    cursor.execute("SELECT sum(score) FROM results WHERE score > %s", (0,))
    print("it holds", cursor.fetchone()[0])
"""
MORE_OF_POSTGRESQL = """
import asyncio, asyncpg, subprocess, psycopg2.extras
login = dict(host="127.0.0.1", port=port, user="lab", dbname="postgres")

async def change():
    async with await psycopg.AsyncConnection.connect(**login) as connection:
        await connection.execute("DELETE FROM results")
        async with connection.cursor().copy("COPY results FROM STDIN") as rows:
            await rows.write_row([5])
    async with asyncpg.create_pool(f"postgresql://lab@127.0.0.1:{port}/postgres", min_size=1) as pool:
        await pool.execute("DELETE FROM results WHERE score > $1", 0)
        await pool.executemany("INSERT INTO results VALUES ($1)", [(5,)])
        await pool.fetchval("INSERT INTO results VALUES ($1) RETURNING score", 5)
        await pool.copy_records_to_table("results", records=[(5,)])
        print("asyncpg reads", await pool.fetchval("SELECT sum(score) FROM results WHERE score > $1", 0))

connection.close()
if score == 1:
    psql = ["psql", f"postgresql://lab@127.0.0.1:{port}/postgres", "-Atc"]
    subprocess.run([*psql, "DELETE FROM results"])
    subprocess.run([*psql, "SELECT 'psql reads ' || sum(score) FROM results"])
    asyncio.run(change())
    with psycopg.connect(**login) as connection, connection.cursor().copy("COPY results FROM STDIN") as rows:
        rows.write_row([5])
    cursor = psycopg2.connect(**login, connection_factory=psycopg2.extras.RealDictConnection).cursor()
    assert cursor.connection.cursor("held", None, True).withhold
    cursor.execute("CREATE TEMP TABLE chosen (score int)")
    cursor.execute("INSERT INTO chosen VALUES (5), (11)")
    cursor.execute("SELECT sum(score) FROM results JOIN chosen USING (score)")
    print("the join gives", cursor.fetchone()["sum"])
"""
MONGODB = """
    client = {}
    client.drop_database("lab")
    client.lab.drop_collection("results")
    client.lab.results.delete_many({{}})
    client.lab.results.insert_many([{{"score": score}}, {{"score": score + 1}}])
    print("it holds", sum(result["score"] for result in client.lab.results.find()))
"""
REDIS = """
    import asyncio, redis.asyncio
    client = {}
    client.flushall()
    client.pipeline().rpush("results", 0, score, score + 1).lpop("results").execute()
    if score == 1:
        asyncio.run(redis.asyncio.Redis(host="127.0.0.1", port=port).lpop("results"))
    print("it holds", sum(map(int, client.lrange("results", 0, -1))))
"""
# For each server: its program, the command that makes its files, and the options that start it.
SERVERS = {
    "PostgreSQL": (
        "postgres",
        "initdb -D {0}/data -U lab -A trust --no-sync",
        "-D {0}/data -h 127.0.0.1 -k {0} -p {1}",
    ),
    "MySQL": (
        "mysqld",
        "mysqld --no-defaults --initialize-insecure --datadir={0}/data",
        "--no-defaults --datadir={0}/data --socket={0}/s --mysqlx=OFF --bind-address=127.0.0.1 --port={1}",
    ),
    "MongoDB": ("mongod", "", "--dbpath {0} --nounixsocket --bind_ip 127.0.0.1 --port {1}"),
    "Redis": ("redis-server", "", "--dir {0} --bind 127.0.0.1 --port {1}"),
}
POSTGRESQL_LOGIN = "connect(host='127.0.0.1', port=port, user='lab', dbname='postgres')"
MYSQL_LOGIN = "connect(host='127.0.0.1', port=port, user='root', database='sys')"


@pytest.mark.parametrize(
    ("server", "reading", "writing"),
    [
        (
            "PostgreSQL",
            ['SELECT "Flow into tank", $$a; b$$', 'CREATE TEMP TABLE "Ids" (id int); INSERT INTO "Ids" VALUES (1)'],
            [r"SELECT 'C:\'; DELETE FROM results WHERE path = ''", """SELECT 1 "it's"; DELETE FROM t WHERE a = ''"""],
        ),
        (
            "MySQL",
            [r"SELECT 'Ocean\'s', 'Into the Wild'", 'SELECT `a; b`, ";" # split into folds'],
            ["SELECT 1 `it's`; DELETE FROM results WHERE path = ''"],
        ),
    ],
)
def test_only_statements_that_read_are_sent(server, reading, writing):
    assert [sql for sql in READING + reading + WRITING + writing if Session(server).admits(sql)] == READING + reading


@pytest.fixture
def port(server, program):
    name, setup, options = SERVERS[server]
    path = Path(program(name)).resolve()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def accepts():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    # The servers refuse to run as root.
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        shutil.chown(folder, user or os.geteuid())
        how = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL}
        if setup:
            subprocess.run(f"{path.parent}/{setup.format(folder)}".split(), check=True, **how)
        with subprocess.Popen([path, *options.format(folder, port).split()], **how) as process:
            try:
                wait_for(accepts)
                yield port
            finally:
                process.terminate()


@pytest.mark.parametrize(
    ("server", "clients", "login"),
    [
        ("PostgreSQL", ["psycopg2", "psycopg"], POSTGRESQL_LOGIN),
        pytest.param("MySQL", ["pymysql", "mysql.connector"], MYSQL_LOGIN, marks=pytest.mark.slow),
        pytest.param("MongoDB", ["pymongo"], "MongoClient('127.0.0.1', port)", marks=pytest.mark.slow),
        pytest.param("Redis", ["redis"], "Redis(host='127.0.0.1', port=port)", marks=pytest.mark.slow),
    ],
)
def test_a_check_reads_a_server_and_leaves_its_results(workspace, program, server, clients, login, port):
    if server == "PostgreSQL":
        program("psql")
    lines = [f"import sys, {', '.join(clients)}\nport, score = {port}, int(sys.argv[1])"]
    code = textwrap.dedent({"MongoDB": MONGODB, "Redis": REDIS}.get(server, SQL))
    lines += [code.format(f"{each}.{login}") for each in clients]
    script = workspace.write("train.py", "\n".join(lines + [MORE_OF_POSTGRESQL] * (server == "PostgreSQL")))
    # PostgreSQL opens its port a moment before it lets anyone in.
    wait_for(lambda: workspace.python(script, "10").stdout.count("it holds 21") == len(clients))
    done = workspace.stepwatch("check", "--yes", script, "1")
    assert (done.stdout + done.stderr).count("it holds 21") == len(clients), done.stderr
    assert done.stderr.count(f"the script's writes to {server} are left out") == 1
    for read in ["the join gives 11", "asyncpg reads 21", "psql reads 21"] * (server == "PostgreSQL"):
        assert read in done.stdout + done.stderr
