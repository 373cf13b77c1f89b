"""A hook for the two-process test: removes rank 1's boxes, and saves each rank's parameters."""

import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from torch.nn.utils import parameters_to_vector


def _flatten_parameters(model):
    return parameters_to_vector(p.detach().contiguous() for p in model.parameters())


@HOOKS.register_module()
class RankProbe(Hook):
    def before_train(self, runner):
        self.initial_parameters = _flatten_parameters(runner.model)

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        for sample in data_batch["data_samples"] if runner.rank else ():
            sample.gt_instances = sample.gt_instances[:0]

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        assert runner.optim_wrapper.finite

    def after_train(self, runner):
        final_parameters = _flatten_parameters(runner.model)
        result = dict(
            parameters=final_parameters,
            moved=not torch.equal(final_parameters, self.initial_parameters),
        )
        torch.save(result, f"{runner.work_dir}/rank{runner.rank}.pt")
