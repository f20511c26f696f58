"""The HTML report: one file, with no script and nothing to fetch."""

from collections.abc import Sequence

import jinja2

from kvroute_harness.measures import Slo
from kvroute_harness.report.conclusion import describe_run
from kvroute_harness.report.figures import figure_rows
from kvroute_harness.report.opening import write_opening
from kvroute_harness.report.saved import SavedRun

# How a report is known, so that no other file is ever replaced by one.
OPENING = "<!doctype html>\n<!-- kvroute report -->\n"

_TEMPLATE = """\
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="content-security-policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>kvroute: {{ title }}</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #101828; background: white; margin: 0 auto;
  padding: 24px; max-width: 1200px }
h1 { font-size: 22px; margin: 0; overflow-wrap: anywhere }
h2 { font-size: 15px; margin: 0 0 4px }
p { color: #475467; margin: 4px 0 16px; overflow-wrap: anywhere }
.conclusion { font-size: 18px; font-weight: 600; color: inherit; margin: 12px 0 8px }
ul { list-style: none; margin: 0 0 8px; padding: 0; overflow-wrap: anywhere }
.evidence { color: inherit; margin: 0 0 8px }
.assumptions { list-style: disc; padding-left: 20px; margin-bottom: 20px; color: #475467 }
.warning { background: #fffaeb; border-left: 4px solid #e69f00; color: inherit; padding: 8px 12px }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { border-bottom: 1px solid #eaecf0; padding: 3px 14px; text-align: right }
tbody th { font-weight: normal; color: #475467; text-align: left; padding-left: 0; white-space: nowrap }
i { display: inline-block; width: 11px; height: 11px; border-radius: 2px; margin-right: 6px }
.legend { position: sticky; top: 0; background: white; color: inherit; margin: 20px 0 0; padding: 8px 0 }
.legend span { margin-right: 18px }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)); gap: 20px }
figure { margin: 0 }
figcaption { font-weight: 600 }
svg { width: 100%; height: auto }
@media (max-width: 600px) {
  body { padding: 12px }
  table { font-size: 13px }
  th, td { padding: 3px 5px }
  tbody th { white-space: normal }
}
</style>
{% macro name(index) -%}
<i style="background: {{ colour(index) }}"></i>{{ summaries[index].policy }}
{%- endmacro %}
<h1>{{ title }}</h1>
<p class="conclusion">{{ opening.conclusion }}</p>
{% for text in opening.evidence %}<p class="evidence">{{ text }}</p>{% endfor %}
{% for warning in warnings %}<p class="warning">{{ warning }}</p>{% endfor %}
<ul>{% for text in descriptions %}<li>{{ name(loop.index0) }} {{ text }}{% endfor %}</ul>
<p>{{ caption }}</p>
{% if opening.assumptions -%}
<h2>What the simulation assumes</h2>
<ul class="assumptions">{% for text in opening.assumptions %}<li>{{ text }}{% endfor %}</ul>
{% endif -%}
<div class="scroll"><table>
<thead><tr><td>{% for _ in summaries %}<th scope="col">{{ name(loop.index0) }}{% endfor %}
<tbody>
{% for label, cells in rows -%}
<tr><th scope="row">{{ label }}{% for cell in cells %}<td>{{ cell }}{% endfor %}
{% endfor -%}
</table></div>
<p class="legend">{% for _ in summaries %}<span>{{ name(loop.index0) }}</span> {% endfor %}</p>
<div class="plots">
{% for heading, svg in plots -%}
<figure><figcaption>{{ heading }}</figcaption>{{ svg | safe }}</figure>
{% endfor -%}
</div>
</html>
"""


def render_page(
    title: str, caption: str, warnings: Sequence[str], shown: Sequence[SavedRun], slo: Slo
) -> str:
    """Return the report on these runs as one HTML page."""
    from kvroute_harness.report.plots import colour, draw_plots

    runs = [saved.run for saved in shown]
    summaries = [run.summary for run in runs]
    return OPENING + jinja2.Environment(autoescape=True).from_string(_TEMPLATE).render(
        title=title,
        opening=write_opening(shown),
        descriptions=list(map(describe_run, summaries)),
        caption=caption,
        warnings=warnings,
        summaries=summaries,
        rows=figure_rows(summaries),
        plots=draw_plots(runs, slo),
        colour=colour,
    )
