import pytest
from attrs import evolve
from helpers import fault
from PIL import Image

import rcdm


@pytest.mark.parametrize(
    ("error", "kind", "size"),
    [
        (fault("fixed", delta=-0.05), "fixed", -0.05),
        (fault("gain", factor=1.2), "gain", 1.2),
        (fault("pattern", std=0.2), "pattern", 0.2),
        (fault("input-offset", delta=0.2), "input-offset", 0.2),
        (fault("drift", amplitude=0.2, frequency=3), "drift", 0.2),
        (fault("random", std=0.2), "noise", 0.2),
        (fault("input-noise"), "noise", None),
        (fault("condition-noise"), "condition-noise", None),
        (fault("quantize"), "weights", None),
        (fault("label-flip", rate=0.5), "labels", None),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_each_fault_is_named_and_measured(mnist, error, kind, size):
    found = rcdm.diagnose(mnist, error)
    assert [symptom.kind for symptom in found.symptoms] == [kind]
    assert size is None or found.symptoms[0].size == pytest.approx(size, rel=0.1)
    assert found.controller == (None if kind == "labels" else "auto")


def test_the_steps_and_the_branch_are_found(mnist):
    (symptom,) = rcdm.diagnose(mnist, fault("fixed", window=[0.2, 0.6], branch="unconditional")).symptoms
    assert (symptom.times, symptom.branch) == ((0.2, 0.6), "unconditional")


def test_without_a_signature_it_says_what_it_cannot_see(mnist):
    blind = evolve(mnist, signature=None)
    assert rcdm.diagnose(blind, fault("fixed")).symptoms[0].size == pytest.approx(0.3, abs=0.002)
    assert "No fault was found" in str(rcdm.diagnose(blind))
    assert "no signature" in str(rcdm.diagnose(blind))


def test_the_commands(cli, tmp_path):
    assert "healthy" in cli("diagnose", "builtin:mnist-unet")
    cli("signature", "builtin:mnist-unet", "--out", "healthy.safetensors", "--probes", 8)
    said = cli("diagnose", "builtin:mnist-unet", "--signature", "healthy.safetensors", "--set", "error=fixed")
    assert "a fixed error of +0.3 in the output, at every step" in said
    assert Image.open(tmp_path / "diagnosis.png").width > 500
    assert "exists" in cli("signature", "builtin:mnist-unet", "--out", "healthy.safetensors", status=2)
    assert "another network" in cli("diagnose", "builtin:cifar10-unet", "--signature", "healthy.safetensors", status=2)
