from ..npu import utils


def get_cann_version() -> str:
    return utils.get_cann_version()
