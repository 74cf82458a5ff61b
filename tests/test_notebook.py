import nbformat
from nbclient import NotebookClient

TRAIN = """
import olympus_obs as oo

table = oo.TrialTable("loss")
obs = oo.ObserverList(oo.Loss(), oo.Progress(), oo.Logger("runs", interval=2), table)
obs.new_trial({"note": "<script>"}, "<img>")
for epoch in obs.epochs(3):
    for batch in obs.batches(range(10)):
        obs.record(loss=1 / epoch)
        obs.publish(**{"<i>": "<b>"})
"""


def test_a_real_notebook_shows_one_bar_tables_and_a_figure(tmp_path):
    sources = [TRAIN, "obs", "table", "oo.plot_runs('runs')"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    NotebookClient(notebook, timeout=120, kernel_name="python3").execute(cwd=tmp_path)
    (bar,), (values,), (trials,), (figure,) = ([o.data for o in c.outputs] for c in notebook.cells)
    assert "application/vnd.jupyter.widget-view+json" in bar
    widgets = notebook.metadata.widgets["application/vnd.jupyter.widget-state+json"]["state"]
    shown = " ".join(str(widget["state"].get("value")) for widget in widgets.values())
    assert "100%" in shown
    assert "0.3333" in shown
    assert "0.3333" in values["text/html"]
    assert "&lt;img&gt;" in trials["text/html"]
    assert not any(tag in shown + values["text/html"] for tag in ("<i>", "<b>"))
    assert figure["image/png"].startswith("iVBOR")
