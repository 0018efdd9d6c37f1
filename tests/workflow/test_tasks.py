"""What goes into a task's key."""

from dataclasses import dataclass

from toy_steps import toy_task

from wsi_ipf.core.settings import Settings


def test_a_new_setting_leaves_the_key_as_it_was_until_it_is_used():
    @dataclass(frozen=True)
    class Old:
        images: int = 10

    @dataclass(frozen=True)
    class New(Old):
        decay: float = 0.0

    class OldJob(Settings):
        gan: Old

    class NewJob(Settings):
        gan: New
        shuffled: bool = False

    jobs = OldJob(gan=Old(5)), NewJob(gan=New(5)), NewJob(gan=New(5, 0.1)), NewJob(gan=New(5), shuffled=True)
    old, unused, *used = (toy_task("a", settings=job).key for job in jobs)
    assert old == unused
    assert len({old, *used}) == 3
