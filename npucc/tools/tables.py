"""Plain-text tables for reports."""

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[str]) -> str:
    """Columns whose titles are in `numeric` are aligned to the right."""
    lines = [header, *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    aligners = [str.rjust if title in numeric else str.ljust for title in header]
    return "\n".join(
        "  ".join(align(cell, width) for align, cell, width in zip(aligners, line, widths)).rstrip()
        for line in lines
    )


def printable(text: str) -> str:
    """Escape line breaks and terminal controls, which a module's name may hold."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def byte_count(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} GiB"
