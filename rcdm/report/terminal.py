"""Results as a table in the terminal."""

from rich import box
from rich.table import Table as Grid

from rcdm import console
from rcdm.report.comparison import cases_of, grouped, percent, verdict
from rcdm.tables import Table


def print_results(results: Table) -> None:
    cases = cases_of(results["cells"])
    for alike in grouped(cases, lambda case: case.distance):
        names = list(
            dict.fromkeys(n for case in alike for n in case.metrics if not n.startswith(("precision", "recall")))
        )
        grid = Grid(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for heading in ("fault", "controller", "knows"):
            grid.add_column(heading, overflow="fold")
        for heading in (*names, "× clean", "recovered", "calls/step"):
            grid.add_column(heading, justify="right", overflow="fold")
        for case in alike:
            for index, entry in enumerate(case.entries):
                scores = ["diverged" if entry.diverged else str(entry.score(name)) for name in names]
                ratio = "diverged" if entry.diverged else str(entry.ratios)
                lead = ("" if index else case.title, entry.label, entry.knows)
                grid.add_row(*lead, *scores, ratio, percent(case.recovered(entry)), f"{entry.calls:.2f}")
            grid.add_section()
        console.show(grid)
    console.out.print(" ".join(verdict(cases)), soft_wrap=True)
