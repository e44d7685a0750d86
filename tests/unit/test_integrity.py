"""No change of a saved archive may both pass the check and alter what torch reads."""

import io
import pickle

import pytest
import torch

from tests.support.checkpoints import failure_of, flip_a_bit
from tests.support.ranks import on_npu

VALUES = torch.arange(1.0, 9.0)


def flip_every_bit(file, every):
    from npu_adapter.mcore.saving.integrity import fault_of_file

    torch.save(VALUES, buffer := io.BytesIO())
    whole, missed, refused = buffer.getvalue(), [], 0
    for position in range(0, 8 * len(whole), every):
        content = bytearray(whole)
        content[position // 8] ^= 1 << position % 8
        file.write_bytes(content)
        if fault_of_file(file):
            refused += 1
        elif failure_of(
            lambda: torch.testing.assert_close(torch.load(file), VALUES, rtol=0, atol=0)
        ):
            missed.append(position)
    return missed, refused


@pytest.mark.parametrize("every", [13, pytest.param(1, marks=pytest.mark.slow)])
def test_a_flipped_bit_is_refused_or_harmless(every, tmp_path):
    ((missed, refused),) = on_npu(flip_every_bit, tmp_path / "saved.pt", every, init=False)
    assert refused and not missed


def faults_of_sound_and_large_files(file):
    from npu_adapter.mcore.saving.integrity import fault_of_file

    faults = []
    for options in ({"_use_new_zipfile_serialization": False}, {}):
        torch.save(torch.ones(2**20), file, **options)
        faults.append(fault_of_file(file))
    flip_a_bit(file)
    faults.append(fault_of_file(file))
    torch.serialization.set_crc32_options(False)
    torch.save(VALUES, file)
    return [*faults, fault_of_file(file)]


def test_files_without_checksums_pass(tmp_path):
    (faults,) = on_npu(faults_of_sound_and_large_files, tmp_path / "saved.pt", init=False)
    assert [bool(fault) for fault in faults] == [False, False, True, False]


def damage_a_sealed_pickle(file):
    from npu_adapter.mcore.saving.integrity import check_seal, seal

    file.write_bytes(pickle.dumps({"offset": 1234}))
    check_seal(file)
    seal(file)
    check_seal(file)
    passed = []
    for position in range(file.stat().st_size):
        flip_a_bit(file, position)
        passed += [] if failure_of(check_seal, file) else [position]
        flip_a_bit(file, position)
    return passed, pickle.loads(file.read_bytes())


def test_a_seal_covers_every_byte_and_pickle_passes_over_it(tmp_path):
    assert on_npu(damage_a_sealed_pickle, tmp_path / "p", init=False) == [([], {"offset": 1234})]
