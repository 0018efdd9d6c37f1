"""The schedule, and what the trainers of all families share."""

import pytest
import torch
from sample_gans import FITS_EVERY_FAMILY, every_model, family_settings, train_to_end, trainer_on_noise

from gan.training import TrainerSetup, TrainingSchedule
from wsi_ipf.workflow.training import load_state, save_state


def test_the_schedule_is_in_images_shown():
    schedule = TrainingSchedule.from_settings(family_settings("pggan", images=7 * 2560), patches=1)
    stages = [schedule.at(step) for step in range(schedule.total_steps)]
    assert [stage.batch for stage in stages if stage.first] == [128, 128, 128, 64, 32, 16, 8]
    assert sum(stage.batch for stage in stages) == 7 * 2560
    assert schedule.images_after(len(stages)) == 7 * 2560
    assert [stage.alpha for stage in stages if stage.level == 1] == [n / 10 for n in range(1, 11)] + [1] * 10
    assert (
        TrainingSchedule.from_settings(family_settings("dcgan", epochs=2000), patches=400).total_steps == 2000 * 400 / 8
    )


@pytest.mark.slow
@every_model
def test_training_resumes_mid_fade_to_the_same_weights(model, tmp_path):
    unbroken, resumed = (trainer_on_noise(model, TrainerSetup(seed=3), **FITS_EVERY_FAMILY) for _ in range(2))
    for _ in range(4):
        unbroken.step()
    unbroken.sampling_generator()  # as the sample grids do
    assert (0 < unbroken.schedule.at(4).alpha < 1) == (model == "pggan")
    save_state(unbroken.state_dict(), tmp_path / "state")
    resumed.load_state_dict(load_state(tmp_path / "state"))
    resumed_weights = train_to_end(resumed).sampling_generator().state_dict()
    unbroken_weights = train_to_end(unbroken).sampling_generator().state_dict()
    torch.testing.assert_close(resumed_weights, unbroken_weights, rtol=0, atol=0)


@every_model
@pytest.mark.gpu
def test_each_model_trains_on_the_gpu(model):
    trainer = trainer_on_noise(model, TrainerSetup(0, torch.device("cuda:0"), torch.bfloat16), **FITS_EVERY_FAMILY)
    assert all(trainer.step().isfinite() for _ in range(trainer.total_steps))
