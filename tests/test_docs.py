import re
import shlex
import tomllib

import diffusers
import pytest
from helpers import ROOT
from PIL import Image

import rcdm
from rcdm.config.options import options_of
from rcdm.runs.point import Evaluate

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run: [^\n]+ -->\n+)?```(python|sh|toml)\n(.*?)```", re.DOTALL)


@pytest.fixture
def surroundings(tmp_path):
    """What the pages take the reader to have: photographs, and a hub model, here a tiny one in a folder of its name."""
    for shade, name in enumerate(("tabby cat", "dog")):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for index in range(4):
            Image.new("RGB", (8, 8), (200 * shade, 20 * index, 0)).save(tmp_path / "photos" / name / f"{index}.png")
    levels = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    unet = diffusers.UNet2DModel(sample_size=4, layers_per_block=1, **levels)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained("google/ddpm-cifar10-32")


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_as_written(page, cli, tmp_path, surroundings, fresh_catalogue, brief_rehearsals):
    """In the page's order. A recipe that the page goes on to run as mine.toml is left for that command."""
    text, scope = page.read_text(encoding="utf-8"), {"__name__": "example"}
    for block in BLOCK.finditer(text):
        excused, language, code = block.groups()
        if language == "toml":
            (tmp_path / "mine.toml").write_text(code, encoding="utf-8")
            if excused:
                assert tomllib.loads(code)
            elif "mine.toml" not in text[block.end() :].partition("```toml")[0]:
                assert all(cell["status"] == "ok" for cell in rcdm.run("mine.toml")["cells"])
        elif language == "python" and excused:
            compile(code, page.name, "exec")
        elif language == "python":
            exec(code, scope)
        elif not excused:
            for program, *arguments in (shlex.split(line, comments=True) for line in code.splitlines()):
                assert program in ("rcdm", "rcdm-run")
                assert cli(*["run"] * (program == "rcdm-run"), *arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], link


@pytest.mark.parametrize(("page", "table"), [("training.md", rcdm.Train), ("recipes.md", Evaluate)])
def test_the_training_and_evaluation_keys_are_all_documented(page, table):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    assert [key for key in options_of(table) if f"`{key}`" not in text] == []
