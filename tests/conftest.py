from tests.support import ranks


def pytest_terminal_summary(terminalreporter):
    device = "Ascend NPUs" if ranks.has_npu() else "the emulator (not hardware)"
    terminalreporter.write_line(f"npu device: {device}")
    if ranks.references_used:
        terminalreporter.write_line(f"references: {'; '.join(sorted(ranks.references_used))}")
