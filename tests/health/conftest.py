from tests.delivery.conftest import make_rig

__all__ = ["make_rig"]
