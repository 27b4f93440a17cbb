import subprocess
import sys


def test_importing_jaxcal_leaves_slow_modules_for_later():
    code = "import sys, jaxcal; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    slow = {"scipy.optimize", "scipy.stats", "scipy.special", "matplotlib", "pandas", "optax"}
    assert not slow & set(done.stdout.split())
