"""A script that resumes a run with a model that was built with other arguments."""

from torch import nn

from tests.ranks import own_rank
from tests.training.cases import Case, assert_close, collected_warnings, error_of


class Sloped(Case):
    slope, later_slope = 0.1, None

    def model(self):
        model = nn.Sequential(nn.Linear(4, 6), nn.LeakyReLU(self.slope), nn.Linear(6, 4))
        model.rank = own_rank()
        return model

    def expected(self):
        self.before_step = lambda model, step: step == 4 and setattr(model[1], "negative_slope", self.later_slope)
        return super().expected()


def resume(case):
    with collected_warnings():
        trainer = case.trainer()
        trainer.fit("auto")
    return trainer.model.state_dict()


def test_it_is_refused_with_both_values(pools, tmp_path):
    pools[2].run(resume, Sloped(steps=4, output_dir=tmp_path))
    message = error_of(pools[2], Sloped(slope=0.5, output_dir=tmp_path), resume)
    assert "the model's 1.negative_slope: the run has 0.1, the program 0.5" in message
    assert "resume_settings" in message
    assert "model's rank" not in message


def test_saved_keeps_the_argument_of_the_run_also_on_other_ranks(pools, tmp_path):
    pools[2].run(resume, Sloped(steps=4, output_dir=tmp_path))
    state = pools[3].run(resume, Sloped(slope=0.5, output_dir=tmp_path, resume_settings="saved"))[2]
    assert_close(state, Sloped(later_slope=0.1).expected())


def test_new_takes_that_of_the_program_and_needs_saying_only_once(pools, tmp_path):
    pools[1].run(resume, Sloped(steps=4, output_dir=tmp_path))
    pools[1].run(resume, Sloped(slope=0.5, steps=6, output_dir=tmp_path, resume_settings="new"))
    assert_close(pools[1].run(resume, Sloped(slope=0.5, output_dir=tmp_path))[0], Sloped(later_slope=0.5).expected())
