"""One package, called in two ways."""

from dataclasses import replace

import numpy as np
import pytest

import tvm_vx
from tests.support import saved
from tvm_vx.package.program import Program


@pytest.mark.sim
def test_a_second_entry_point_shares_the_regions_and_survives_the_file(net, tmp_path):
    weights = net.weights(6, 6)
    package = tvm_vx.compile(saved(net, net.MatMul(net.input(1, 6), weights)), "imx8mp", precision="fp32")
    usual = package.manifest.entry_points["main"]
    (call,) = usual.program.calls
    twice = replace(usual, program=Program([call, replace(call, inputs=[1])], [2]))
    replace(package, manifest=replace(package.manifest, other_entry_points={"twice": twice})).save(tmp_path / "m.tar")

    x = net.weights(1, 6)
    for name, expected in ((None, x @ weights), ("twice", x @ weights @ weights)):
        (got,) = tvm_vx.run(tmp_path / "m.tar", x, device="sim", entry_point=name).values()
        np.testing.assert_allclose(got, expected, atol=1e-4)
    with pytest.raises(tvm_vx.InputError, match=r"no entry point 'twise'\. Did you mean 'twice'"):
        tvm_vx.run(tmp_path / "m.tar", x, entry_point="twise")
