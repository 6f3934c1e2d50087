"""For scripts that measure their own memory in a child process."""

# A child inherits `ru_maxrss` from its parent, and the test runner's would hide any growth.
DEFINE_PEAK_MIB = r"""
def peak_mib():
    return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) // 1024
"""
