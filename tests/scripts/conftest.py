import sys

from tests.helpers import ROOT

# The scripts import one another by name, as they can when Python runs one of them.
sys.path.append(str(ROOT / "scripts"))
