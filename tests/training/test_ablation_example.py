import pytest
import torch

from examples import ablation


def test_ablation_prints_gains_over_the_plain_branch(striped_images, tiny_backbone, capsys):
    arguments = [str(striped_images), "--backbone", f"local-dir:{tiny_backbone}"]
    arguments += [
        "--img-size",
        "32",
        "--device",
        "cpu",
        "--seeds",
        "2",
        "--epochs",
        "1",
        "--tables",
        "gha-net-4",
    ]
    ablation.main(arguments)
    output = capsys.readouterr().out
    assert "130 training, 30 validation and 40 test" in output
    rows = {row[0]: row[1:] for line in output.splitlines() if (row := line[2:].split(" | "))}
    for name in ("FABM", "SRL", "GHA-Net"):
        gain = float(rows[name][1].split(" ± ")[0])
        assert gain == pytest.approx(float(rows[name][0]) - float(rows["Plain"][0]), abs=0.11)


def test_ablation_variants_build_and_plain_branches_match_their_sizes():
    variants = {variant for table in ablation.TABLES.values() for variant in table.values()}
    maps = [torch.randn(2, 192 * 2**level, side, side) for level, side in enumerate((4, 4, 2))]
    parameter_counts = {}
    for variant in variants:
        branch = variant.create_branch([192, 384, 768])
        assert branch(maps).shape == (2, branch.num_features)
        parameter_counts[variant] = sum(parameter.numel() for parameter in branch.parameters())
    for variant in (ablation.GHA_NET, ablation.AM_MSFF):
        plain_count = parameter_counts[ablation.Variant(size_reference=variant)]
        assert plain_count == pytest.approx(parameter_counts[variant], rel=0.01)
