"""A run of `verify` as one HTML page that needs no script, font or network."""

from html import escape

from attnhub.conformance.report import findings
from attnhub.conformance.report.findings import Data

_STYLE = """
:root { color-scheme: light dark; --rule: #8884; --dim: light-dark(#59636e, #9aa4af); }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; margin-bottom: 0; } h2 { font-size: 1.15rem; margin: 2rem 0 0; }
p { margin: .3rem 0 .7rem; } .note { color: var(--dim); } p, li, summary { overflow-wrap: anywhere; }
.verdict { font-weight: 600; padding: .6rem .9rem; border-radius: 6px; }
.scroll { overflow-x: auto; } table { border-spacing: 2px; font-variant-numeric: tabular-nums; }
th { font-weight: 500; text-align: left; padding: 0 .8rem 0 0; max-width: 11rem; overflow-wrap: anywhere; }
thead th { text-align: center; vertical-align: bottom; padding: 0 .4rem; } tbody th { min-width: 9rem; }
td { text-align: center; min-width: 5.2rem; padding: .25rem .4rem; border-radius: 3px; white-space: nowrap; }
.none { color: var(--dim); background: #8881; } .fail { background: #c62828; color: #fff; font-weight: 600; }
.fail a { color: inherit; } .heat0, .heat1, .heat2, .heat3 { color: #14202b; }
.heat0 { background: #d7ecf7; } .heat1 { background: #a6d2ec; } .heat2 { background: #fbe9a6; }
.heat3 { background: #f6bd6b; } .key span { display: inline-block; padding: .1rem .6rem; margin-right: 2px; }
details { border-top: 1px solid var(--rule); padding: .5rem 0; } summary { cursor: pointer; font-weight: 600; }
code { display: block; font: 13px/1.4 ui-monospace, monospace; background: #8882; padding: .4rem .6rem;
  margin: .2rem 0 .7rem; border-radius: 4px; overflow-wrap: anywhere; user-select: all; }
"""
_BANDS = (1, 2, 4)  # Scores at which the colour changes.


def _heat(score: float | None) -> str:
    return f"heat{sum((score or 0) >= band for band in _BANDS)}"


def _kind_cell(at: int, tally: Data | None) -> str:
    text = findings.cell(tally)
    if tally is None:
        return '<td class="none" title="outside its rows">-</td>'
    title = "{passed} passed, {failed} failed, {skipped} skipped".format(**tally)
    if tally["failed"]:
        return f'<td class="fail" title="{title}"><a href="#backend-{at}">{text}</a></td>'
    return f'<td class="{_heat(tally["score"]) if tally["passed"] else "none"}" title="{title}">{text}</td>'


def _pair_cell(pair: Data | None) -> str:
    if pair is None:
        return '<td class="none">-</td>'
    shade = _heat(pair["score"]) if pair["ok"] else "fail"
    return f'<td class="{shade}" title="{pair["cases"]} cases in common">{findings.pair_cell(pair)}</td>'


def _table(columns: list[Data], rows: list[tuple[str, list[str]]]) -> str:
    head = "".join(f'<th scope="col">{escape(backend["name"])}</th>' for backend in columns)
    body = "\n".join(f'<tr><th scope="row">{escape(title)}</th>{"".join(cells)}</tr>' for title, cells in rows)
    return f'<div class="scroll"><table><thead><tr><td></td>{head}</tr></thead><tbody>\n{body}\n</tbody></table></div>'


def _backend(at: int, backend: Data, titles: dict[str, str]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in backend["versions"].items())
    counts = f"{backend['passed']} passed, {len(backend['failures'])} failed, {backend['skipped']} skipped"
    parts = [f"<summary>{escape(backend['name'])}: {counts}</summary>"]
    parts += [f'<p class="note">{escape(versions or "No library besides torch")}</p>']
    for failure in backend["failures"]:
        what = f"<b>{titles.get(failure['kind'], 'Loading')}</b>: {escape(failure['detail'])}"
        parts.append(f"<p>{what}</p><code>{escape(failure['replay'])}</code>")
    reasons = dict.fromkeys(skip["detail"] for skip in backend["skips"])
    parts += [f'<p class="note">Skipped: {escape(reason)}</p>' for reason in reasons]
    opened = " open" if 0 < len(backend["failures"]) <= 10 else ""
    return "\n".join([f'<details id="backend-{at}"{opened}>', *parts, "</details>"])


def page(data: Data) -> str:
    ran, titles = findings.ran(data), findings.kinds_run(data)
    at = {backend["name"]: number for number, backend in enumerate(data["backends"])}
    where = f"{data['hardware']} ({data['device']}), torch {data['torch']}"
    where += f", shapes of {data['model']}" if data.get("model") else ""
    bands = ["below 1", "1 to 2", "2 to 4", f"4 to {data['limit']:g}"]
    key = "".join(f'<span class="heat{number}">{band}</span>' for number, band in enumerate(bands))
    by_kind = [
        (title, [_kind_cell(at[each["name"]], each["kinds"].get(kind)) for each in ran])
        for kind, title in titles.items()
    ]
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>attnhub verify</title><style>{_STYLE}</style>",
        f'<h1>attnhub verify</h1><p class="note">{escape(where)}</p>',
        f'<p class="verdict {"heat0" if data["ok"] else "fail"}">{escape(findings.headline(data))}</p>',
        '<h2>Against float64</h2><p class="note">The worst error for each kind of fault, in units of rounding.</p>',
        _table(ran, by_kind),
        f'<p class="key">{key}<span class="fail">failed</span><span class="none">- not declared</span></p>',
    ]
    if data["pairs"]:
        rows = [(one["name"], [_pair_cell(findings.pair_of(data, one, other)) for other in ran]) for one in ran]
        note = f"The worst difference on the cases that both ran. The limit is {data['pair_limit']:.1f}."
        parts += [f'<h2>Against each other</h2><p class="note">{note}</p>', _table(ran, rows)]
        for pair in findings.unexplained(data):
            names = escape(" and ".join(pair["backends"]))
            parts.append(f"<p>{names} differ most in</p><code>{escape(pair['replay'])}</code>")
    parts.append("<h2>Backends</h2>")
    parts += [_backend(at[each["name"]], each, titles) for each in data["backends"] if each["available"]]
    if absent := [each for each in data["backends"] if not each["available"]]:
        items = "".join(f"<li><b>{escape(each['name'])}</b>: {escape(each['reason'])}</li>" for each in absent)
        parts.append(f"<h2>Not available here</h2><ul>{items}</ul>")
    return "\n".join([*parts, "</html>\n"])
