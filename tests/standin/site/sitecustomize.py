"""With this folder on PYTHONPATH, a process that imports CuPy gets the stand-in cards."""

import sys


class BeforeCupy:
    def find_spec(self, name, path=None, target=None):
        if name == "cupy":
            sys.meta_path.remove(self)
            from tests.standin.cupy_device import install

            install()


sys.meta_path.insert(0, BeforeCupy())
