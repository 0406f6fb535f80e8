"""Which tables a report shows, so that every condition stands in one."""

from mechtask.results.records import Table
from mechtask.results.report.evidence import Evidence
from mechtask.results.report.tables import TableView
from mechtask.results.results import Results


def table_views(evidence: Evidence) -> list[TableView]:
    """The stored tables that have results, then tables for the conditions that none shows."""
    views = [TableView(evidence.within(table), table) for table in evidence.tables]
    views = [view for view in views if view.records]
    shown = {(*names[:2], each["condition"]) for v in views for names, each in v.records.items()}
    loose: dict[tuple[str, bool], dict[str, str]] = {}
    places: dict[tuple[str, bool], dict[tuple[str, str], None]] = {}
    # Runs of several conditions go first, since they say which baseline a condition has.
    for run in sorted(evidence.results.runs, key=lambda run: len(run.conditions) == 1):
        own = {(run.model, run.task, name) for name in run.conditions} & evidence.figures.keys()
        names = [name for name in run.conditions if (run.model, run.task, name) in own - shown]
        if names:
            baseline = next(iter(run.conditions))
            kind = baseline, names == [baseline]
            loose.setdefault(kind, {baseline: baseline}).update({name: name for name in names})
            places.setdefault(kind, {})[run.model, run.task] = None
            shown |= own
    for (baseline, alone), rows in loose.items():
        title = baseline if alone else f"Conditions beside {baseline}"
        parts = (evidence.results.select(*place, list(rows)) for place in places[baseline, alone])
        views.append(
            TableView(Evidence(Results.concat(parts)), Table(title, title, rows, baseline))
        )
    return views
