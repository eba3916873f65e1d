STYLE = """
:root {
  color-scheme: light dark;
  --page: #f4f5f7; --card: #fff; --text: #171b22; --muted: #596273; --line: #e2e5ea;
  --accent: #2f6fde; --soft: #b4cbf4; --second: #d2691e; --good: #17794a; --bad: #c0342b; --unsure: #96640a;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #101318; --card: #191d25; --text: #e8ebf0; --muted: #a0a9b8; --line: #2c323d;
    --accent: #5c93f2; --soft: #31497a; --second: #f0a05a; --good: #4fca8c; --bad: #ff8177; --unsure: #e8b64c;
  }
}
* { box-sizing: border-box; }
body {
  max-width: 72rem; margin: 0 auto; padding: clamp(.75rem, 3vw, 2rem);
  background: var(--page); color: var(--text); font: 15px/1.5 Inter, system-ui, sans-serif;
}
h1, h2, p, dl, dd, figure, ul { margin: 0; }
h1 { font-size: 1.15rem; }
h2 { font-size: 1.05rem; }
p, li, dd { overflow-wrap: anywhere; }
header dl { display: flex; flex-wrap: wrap; gap: 0 1.5rem; margin: .25rem 0 1rem; font-size: .85rem; }
header dl div { display: flex; gap: .4rem; }
dt, small, .note, footer { color: var(--muted); }
.note, footer { font-size: .85rem; }
code { font: .9em ui-monospace, monospace; white-space: nowrap; }
pre { font: .9em ui-monospace, monospace; white-space: pre-wrap; user-select: all; }
main { display: grid; grid-template-columns: repeat(2, minmax(0, 1fr)); gap: 1rem; margin-bottom: 1rem; }
section {
  grid-column: 1 / -1; padding: clamp(.85rem, 2.5vw, 1.4rem); break-inside: avoid;
  background: var(--card); border: 1px solid var(--line); border-radius: 10px;
}
#latency, #undrafted { grid-column: auto; }
.verdict { --tone: var(--unsure); border-top: 4px solid var(--tone); }
.verdict.enable { --tone: var(--good); }
.verdict.dont, .verdict.fix { --tone: var(--bad); }
.verdict h2 { color: var(--tone); font-size: 1.7rem; letter-spacing: -.02em; }
.verdict dl {
  display: grid; grid-template-columns: repeat(auto-fit, minmax(8.5rem, 1fr)); gap: .75rem 1rem;
  margin-top: 1rem; padding-top: 1rem; border-top: 1px solid var(--line);
}
.verdict dt { font-size: .85rem; }
.verdict dd { font-size: 1.6rem; font-weight: 600; line-height: 1.25; }
.verdict small { display: block; font-size: .8rem; font-weight: 400; }
.warnings { border-top: 4px solid var(--unsure); }
.warnings ul { padding-left: 1.1rem; }
.pair { display: grid; grid-template-columns: minmax(0, 5fr) minmax(0, 6fr); gap: 2rem; align-items: center; }
svg { display: block; width: 100%; max-width: 34rem; height: auto; margin-top: .5rem; }
.table { overflow-x: auto; margin-top: .5rem; }
table { width: 100%; border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums; }
th, td { padding: .35rem .5rem; text-align: right; border-bottom: 1px solid var(--line); }
th { color: var(--muted); font-weight: 500; font-size: .8rem; vertical-align: bottom; }
td, small { white-space: nowrap; }
tr > :first-child { text-align: left; }
tr:last-child td { border: 0; }
tr.chosen { background: color-mix(in srgb, var(--accent) 12%, transparent); font-weight: 600; }
td small { font-weight: 400; }
#worst td:first-child { white-space: normal; overflow-wrap: anywhere; font-family: ui-monospace, monospace; }
@media (max-width: 54rem) {
  main, .pair { grid-template-columns: minmax(0, 1fr); gap: .75rem; }
  table { font-size: .82rem; }
  th, td { padding: .3rem; }
  td small { display: block; }
}
"""
