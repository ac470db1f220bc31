from itertools import islice, repeat

from crosslane.jobs.blocks import Blocks


def sizes(text, texts_a_second, count=12):
    blocks = Blocks(repeat((text, None, 1)))
    found = []
    for block in islice(blocks, count):
        found.append(len(block))
        blocks.took(len(block) / texts_a_second)
    return found


def test_a_fast_device_soon_has_its_largest_block():
    found = sizes("a few words", 100_000)
    assert found[0] <= 16
    assert 4000 < found[5] == found[-1] <= 8192


def test_a_slow_device_gets_about_a_quarter_of_a_second():
    assert 90 <= sizes("a few words", 400)[-1] <= 110


def test_long_texts_make_short_blocks():
    assert sizes("a" * 1_000_000, 100_000)[-1] == 3


def test_no_record_is_lost_or_moved():
    records = [("a" * (i % 700), i, i) for i in range(500)]
    assert [record for block in Blocks(iter(records)) for record in block] == records
