"""Like ``python SCRIPT`` or ``python -m MODULE``, on this rank's GPU or else on its double."""

import os
import runpy
import sys


def start():
    # The import hook of an editable install would win over the copy that has just been built.
    sys.meta_path[:] = [hook for hook in sys.meta_path if "mpijax" not in type(hook).__module__]
    if os.environ["FEATURES"] == "no gpu":
        return
    if os.environ.get("REHEARSE", "0") in ("", "0"):
        os.environ["JAX_PLATFORMS"] = "cuda,cpu"  # so that JAX cannot fall back in silence
        import mpijax

        mpijax.use_local_gpu()
    else:
        import doubles

        doubles.install(os.environ["FEATURES"])


if __name__ == "__main__":
    start()
    if sys.argv[1] == "-m":
        del sys.argv[:2]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        del sys.argv[0]
        sys.path.insert(0, os.path.dirname(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")
