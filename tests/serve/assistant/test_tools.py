import asyncio
import json
import shutil
import socket
import sqlite3
import sysconfig
from datetime import date
from pathlib import Path

import numpy as np
import psutil
import pytest

from llm.errors import UserError
from serve.assistant import database, sandbox
from serve.assistant.calculator import calculator
from serve.assistant.tools import Toolbox, shorten
from tests.helpers import await_until, living

needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is missing")


@pytest.mark.parametrize(
    ("expression", "value"),
    [("2 + 3 * 4", 14), ("2^3*2", 16), ("0.1+0.2", 0.3), (" -sqrt(16)", -4), ("7**30", 7**30)],
)
def test_the_calculator_is_right(expression, value):
    assert calculator(expression) == value


@pytest.mark.parametrize(
    "expression",
    [
        *("__import__('os')", "().__class__", "'a' * 9", "1,000 + 1", "", "1 / 0", "(-1) ** 0.5"),
        *("9**9**9", "round(1, -10**9)", "1e308 * 10", "-" * 999 + "1", "1+" * 600 + "1", "\0"),
    ],
    ids=lambda expression: repr(expression[:20]),
)
def test_the_calculator_refuses_all_else(expression):
    with pytest.raises(UserError):
        calculator(expression)


@pytest.fixture
def shop(tmp_path):
    with sqlite3.connect(file := tmp_path / "shop #1?.db") as connection:
        connection.execute("CREATE TABLE items (name TEXT, price INT)")
        connection.executemany("INSERT INTO items VALUES (?, ?)", [("pen", n) for n in range(99)])
    return file


def test_sql_reads_and_says_when_rows_are_left_out(shop):
    assert database.select(shop, "SELECT sum(price) n FROM items;") == {
        "columns": ["n"],
        "rows": [[4851]],
    }
    assert "first 50" in database.select(shop, "SELECT * FROM items")["note"]
    assert database.schema_of(shop) == "CREATE TABLE items (name TEXT, price INT);"


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM items",
        "SELECT 1; DROP TABLE items",
        "CREATE TEMP TABLE t AS SELECT 1",
        "ATTACH '{folder}/other.db' AS other",
        "VACUUM INTO '{folder}/copy.db'",
        "PRAGMA journal_mode = WAL",
        "SELECT load_extension('{folder}/code')",
        "SELECT length(zeroblob(1000000000))",
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n",
    ],
)
def test_sql_can_do_nothing_else(shop, query, monkeypatch):
    monkeypatch.setattr(database, "SECONDS", 0.1)
    before = shop.read_bytes()
    with pytest.raises(UserError):
        database.select(shop, query.format(folder=shop.parent))
    assert (shop.read_bytes(), [*shop.parent.iterdir()]) == (before, [shop])


def test_a_function_is_offered_by_its_signature_and_its_failures_stay_private():
    async def weather(city: str, days: int = 1):
        """The forecast."""
        return {"Oslo": ["rain"] * days}[city]

    box = Toolbox([weather])
    ((_, offered),) = [tool.values() for tool in box.offered]
    assert (offered["description"], offered["parameters"]["required"]) == (
        "The forecast.",
        ["city"],
    )
    calls = [{"city": "Oslo", "days": 2}, {"city": "a secret"}, {"city": "Oslo", "days": "x"}]
    good, failed, wrong = (asyncio.run(box.run("weather", arguments)) for arguments in calls)
    assert (good, failed) == ({"data": ["rain", "rain"]}, {"error": "KeyError"})
    assert wrong["error"].startswith("days: ")


def test_any_result_becomes_json_and_is_cut_to_its_tokens(tokenizer):
    def sales():
        return {date(2024, 1, 1): 3, np.int64(2): {"7" * 999}}

    outcome = asyncio.run(Toolbox([sales]).run("sales", {}))
    assert outcome == {"data": {"2024-01-01": 3, "2": ["7" * 999]}}
    assert json.loads(shorten(outcome, tokenizer, 2000)) == outcome
    assert 60 < len(tokenizer.encode(shown := shorten(outcome, tokenizer, 100))) <= 100
    assert json.loads(shown)["cut_from"] > 999


@needs_bubblewrap
def test_the_sandbox_runs_python_and_keeps_nothing(monkeypatch):
    monkeypatch.setenv("SECRET", "1")
    code = (
        "import os, statistics; print(statistics.mean([1, 2]), os.listdir(), os.getenv('SECRET'))"
    )
    for _ in range(2):
        assert sandbox.python(f"{code}; open('note', 'w')") == "1.5 [] None\n"


@needs_bubblewrap
def test_the_sandbox_finds_a_python_that_lies_behind_a_link(tmp_path, monkeypatch):
    library = Path(sysconfig.get_path("stdlib"))
    (tmp_path / "lib").symlink_to(library.parent)
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path / "lib" / library.name))
    assert sandbox.python("import fractions; print(fractions.Fraction(2, 4))") == "1/2\n"


@needs_bubblewrap
@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("bytearray(8 << 30)", "MemoryError"),
        (f"open({__file__!r})", "FileNotFoundError"),
        ("open('/etc/passwd')", "FileNotFoundError"),
        ("import os; open(os.__file__, 'a')", "Read-only"),
        ("import os; os.fork()", "PermissionError"),
        ("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))", "not allowed"),
        ("for n in range(99): open(str(n), 'wb', 0).write(bytes(1 << 20))", "No space"),
        ("while True: print('x' * 9999)", "."),
    ],
)
def test_the_sandbox_fails_cleanly(code, complaint):
    with pytest.raises(UserError, match=complaint):
        sandbox.python(code)


@needs_bubblewrap
def test_an_endless_loop_is_stopped_and_leaves_no_process(monkeypatch):
    monkeypatch.setattr(sandbox, "SECONDS", 0.5)
    monkeypatch.setattr(sandbox, "PRELUDE", f"{sandbox.PRELUDE}# {id(monkeypatch)}")
    with pytest.raises(UserError, match="stopped after"):
        sandbox.python("while True: pass")
    await_until(
        lambda: (
            not living(
                p
                for p in psutil.process_iter(["cmdline"])
                if sandbox.PRELUDE in (p.info["cmdline"] or [])
            )
        ),
        seconds=5,
    )


@needs_bubblewrap
@pytest.mark.parametrize("refused", [sandbox.REFUSED, {}], ids=["seccomp", "the namespace alone"])
def test_the_sandbox_cannot_reach_a_server_on_loopback(refused, monkeypatch):
    monkeypatch.setattr(sandbox, "REFUSED", refused)
    with socket.create_server(("127.0.0.1", 0)) as server:
        with pytest.raises(UserError, match="PermissionError" if refused else "ConnectionRefused"):
            sandbox.python(f"import socket; socket.socket().connect({server.getsockname()})")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
