"""Timing, and tables in Markdown."""

import timeit


def seconds(function, repeats=5):
    """The best of several calls, which is the one least disturbed by other work."""
    return min(timeit.repeat(function, number=1, repeat=repeats))


def in_turns(functions, repeats=5):
    """`seconds` for each function. They take turns, so a slow spell hits them all."""
    times = [[seconds(function, 1) for function in functions] for _ in range(repeats)]
    return [min(column) for column in zip(*times, strict=True)]


def duration(value):
    return f"{1000 * value:.3g} ms" if value < 0.9995 else f"{value:.3g} s"


def table(title, header, rows):
    """Print the rows as they are measured."""
    print(f"\n## {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
