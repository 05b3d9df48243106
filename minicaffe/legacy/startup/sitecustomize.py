"""`minicaffe run` puts this folder on PYTHONPATH, so that each Python that a script starts is prepared too.

Any Python may find it, even Python 2, so the syntax is old, and only minicaffe's own Python acts.
"""

import os
import sys


def _start():  # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    this = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401 (the installation's own, which this one hid)
    except ImportError:
        sys.modules["sitecustomize"] = this
    if os.environ.get("MINICAFFE_RUN_PREFIX") == sys.prefix + sys.version[:4]:
        from minicaffe.legacy import patch

        patch()


_start()
