"""Fixes to the MMDetection stack. Each does nothing where it is not needed."""

from . import (
    child_processes,
    config_snapshot,
    config_text,
    find_loader,
    host_check,
    loading_pipeline,
    log_forwarding,
    mmcv_ops,
    package_lookup,
    preprocessor_binding,
)

find_loader.install()
host_check.require_mmdetection()
mmcv_ops.install()
package_lookup.install()
config_snapshot.install()
config_text.install()
log_forwarding.install()
loading_pipeline.install()
preprocessor_binding.install()
child_processes.install()
