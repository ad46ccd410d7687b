"""Tells the SQL statements that leave a server's data as it is from all others."""

from __future__ import annotations

import re

_FLAGS = re.IGNORECASE | re.DOTALL
_COMMENT = r"--[^\n]*|/\*(?!!).*?\*/"
_NOT_CODE = {
    "PostgreSQL": re.compile(rf"""{_COMMENT}|\bE'(?:[^'\\]|\\.)*'|'[^']*'|"[^"]*"|(\$\w*\$).*?\1""", _FLAGS),
    "MySQL": re.compile(rf"""{_COMMENT}|#[^\n]*|'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`[^`]*`""", _FLAGS),
}
_QUOTED_NAME = re.compile(r"""["`](\w+)["`]""")
_WAS_QUOTED = "0quoted0"
_BEGINS_AS_A_READ = re.compile(
    r"[(\s]*(SELECT|WITH|VALUES|TABLE|SHOW|DESC|DESCRIBE|EXPLAIN|USE|SET|RESET|DECLARE|FETCH|CLOSE|BEGIN"
    r"|START|COMMIT|ROLLBACK|SAVEPOINT|RELEASE|(UN)?LISTEN|DEALLOCATE|COPY\b.*\bTO\s+STDOUT|$)(?!\w)",
    _FLAGS,
)
_GOES_ON_TO_WRITE = re.compile(
    r"\b(INSERT|MERGE)\s+INTO\b|\bINTO\s+(?!@|TEMP(ORARY)?\s)"
    r"|([()]|ANALYZE|VERBOSE)\s*(UPDATE\s.+\sSET|DELETE\s+FROM|CREATE)\s",
    _FLAGS,
)
_MAKES_ITS_OWN = re.compile(
    r"""\s*(?:CREATE\s+TEMP(?:ORARY)?\s+(?:TABLE|VIEW)(?:\s+IF\s+NOT\s+EXISTS)?\s+(\w+)(.*)"""
    r"|PREPARE\s+(\w+)[^;]*?\bAS\b(\s*\(?\s*(?:SELECT|WITH)\b.*))",
    _FLAGS,
)
_USES_BY_NAME = re.compile(r"""\s*(?:INSERT\s+INTO|COPY|EXECUTE)\s+(\w+)\b(?!\s*\.)(.*)""", _FLAGS)


class Session:
    """One connection. Its temporary tables and its prepared queries end with it, so they are its own to use."""

    def __init__(self, server: str) -> None:
        self._not_code = _NOT_CODE[server]
        self._own: set[str] = set()

    def admits(self, sql: str) -> bool:
        """A statement that is not known to be harmless does not count."""
        own = {*self._own}
        statements = self._not_code.sub(_masked, sql).split(";")
        if is_harmless := all(_is_harmless(statement, own) for statement in statements):
            self._own = own
        return is_harmless


def _masked(found: re.Match[str]) -> str:
    """A quoted name stays, marked so that it reads as no keyword."""
    return f" {_WAS_QUOTED}{name[1]} " if (name := _QUOTED_NAME.fullmatch(found[0])) else " "


def _is_harmless(statement: str, own: set[str]) -> bool:
    """Adds to `own` the name of what it makes."""
    if made := _MAKES_ITS_OWN.match(statement):
        # Once the table has gone, its name may be a lasting one's again.
        if not re.search(r"ON\s+COMMIT\s+DROP", statement, _FLAGS):
            own.add((made[1] or made[3]).lower().removeprefix(_WAS_QUOTED))
        return not _GOES_ON_TO_WRITE.search(made[2] or made[4] or "")
    if (used := _USES_BY_NAME.match(statement)) and used[1].lower().removeprefix(_WAS_QUOTED) in own:
        return not _GOES_ON_TO_WRITE.search(used[2])
    return bool(_BEGINS_AS_A_READ.match(statement)) and not _GOES_ON_TO_WRITE.search(statement)
