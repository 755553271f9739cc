import base64
import io
import json

import pytest
from PIL import Image

from agentstream.testing import tool_use

READ = tool_use("Read", file_path="n.ipynb")
OUTPUTS = [
    {"output_type": "stream", "name": "stdout", "text": ["forty-two\n"]},
    {"output_type": "display_data", "data": {"image/png": "AAAA", "text/plain": ["<Figure>"]}, "metadata": {}},
    {"output_type": "error", "ename": "KeyError", "evalue": "'x'", "traceback": ["\x1b[31mline 1\x1b[0m"]},
]
CODE = {"cell_type": "code", "execution_count": 1, "id": "c1", "metadata": {}, "outputs": OUTPUTS, "source": ["6 * 7"]}
PROSE = {"cell_type": "markdown", "id": "c2", "metadata": {}, "source": ["# Héading"]}


def notebook(*cells, minor=5):
    body = {"cells": cells, "metadata": {"kernelspec": {"language": "julia"}}, "nbformat": 4, "nbformat_minor": minor}
    return json.dumps(body, indent=1, ensure_ascii=False) + "\n"


def change(cell_id, source, **more):
    return tool_use("NotebookEdit", notebook_path="n.ipynb", cell_id=cell_id, new_source=source, **more)


async def test_cells_are_read_with_their_outputs(use, plant):
    plant({"n.ipynb": notebook(CODE, PROSE)})
    [result] = await use(READ)
    for part in (
        'id="c1"',
        "6 * 7",
        "forty-two",
        "<Figure>\n[An image was left out.",
        "KeyError: 'x'\nline 1\n",
        "Héading",
    ):
        assert part in result.text
    assert [cell.get("language") for cell in result.detail["file"]["cells"]] == ["julia", None]


async def test_a_long_notebook_comes_in_pages(use, plant):
    plant({"n.ipynb": notebook(*({**PROSE, "id": f"c{n}", "source": "x" * 30_000} for n in range(5)))})
    first, rest = await use(READ, tool_use("Read", file_path="n.ipynb", offset=4))
    assert first.text.endswith("offset=4.]") and [c["cell_id"] for c in rest.detail["file"]["cells"]] == ["c3", "c4"]


@pytest.mark.parametrize(("codec", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
async def test_a_replaced_cell_loses_its_outputs_and_the_layout_stays(use, plant, tmp_path, codec, ending):
    plant({"n.ipynb": notebook(CODE, PROSE).replace("\n", ending).encode(codec)})
    _, result = await use(READ, change("c1", "a\nb"))
    expected = notebook({**CODE, "execution_count": None, "outputs": [], "source": ["a\n", "b"]}, PROSE)
    assert (tmp_path / "n.ipynb").read_bytes() == expected.replace("\n", ending).encode(codec)
    assert (result.detail["old_source"], result.detail["updated_file"]) == ("6 * 7", expected)


async def test_insert_delete_and_change_of_type(use, plant, tmp_path):
    plant({"n.ipynb": notebook(CODE, PROSE)})
    steps = [change(None, "top", edit_mode="insert", cell_type="code"), change("c2", "", edit_mode="delete")]
    mistakes = [change("absent", "x"), change(None, "x"), change("c1", "x", edit_mode="insert")]
    results = await use(change("c1", "unread"), READ, *steps, change("c1", "words", cell_type="markdown"), *mistakes)
    assert [result.error for result in results] == [True, False, False, False, False, True, True, True]
    top, words = json.loads((tmp_path / "n.ipynb").read_text())["cells"]
    assert (top["source"], top["outputs"], top["id"]) == (["top"], [], results[2].detail["cell_id"])
    assert words == {**PROSE, "id": "c1", "source": ["words"]}


async def test_an_old_notebook_is_addressed_by_position_and_gets_no_ids(use, plant, tmp_path):
    cell = {"cell_type": "markdown", "metadata": {}, "source": ["one"]}
    plant({"n.ipynb": notebook(cell, minor=2)})
    _, result = await use(READ, change("cell-0", "two", edit_mode="insert", cell_type="markdown"))
    assert result.detail["cell_id"] == "cell-1"
    assert (tmp_path / "n.ipynb").read_text() == notebook(cell, {**cell, "source": ["two"]}, minor=2)


async def test_a_plot_follows_its_cell_as_an_image(use, plant):
    Image.new("RGB", (4, 4)).save(png := io.BytesIO(), "PNG")
    data = base64.b64encode(png.getvalue()).decode()
    plots = [{"output_type": "display_data", "data": {"image/png": [data[:8] + "\n", data[8:]]}}] * 21
    plant({"n.ipynb": notebook({**CODE, "outputs": plots}, PROSE)})
    [result] = await use(READ)
    assert [block["type"] for block in result.content] == ["text", *["image"] * 20, "text"]
    assert result.content[1]["source"]["data"] == data and result.text.count("left out") == 1
    assert result.detail["file"]["cells"][0]["outputs"][0]["image"] == {"image_data": data, "media_type": "image/png"}
