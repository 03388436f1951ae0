"""The results as one Markdown table."""

from versions.cases import COLUMNS, FAILED, PASSED, REFUSED

_TITLES = {"tensorflow": "TensorFlow", "keras": "Keras", "tf_keras": "tf_keras", "torch": "PyTorch"}


def _cell(verdicts, column):
    found = {verdict for name, verdict in verdicts.items() if COLUMNS.get(name) == column}
    if FAILED in found:
        return "**FAILED**"
    return "refused" if REFUSED in found else "yes" if PASSED in found else ""


def _row(name, result, columns):
    versions = dict(result["versions"])
    python = versions.pop("python", "").rpartition(".")[0]
    title = ", ".join(f"{_TITLES[module]} {version}" for module, version in versions.items())
    return [f"`{name}`", title, python, *(_cell(result["verdicts"], each) for each in columns)]


def markdown(results):
    columns = list(dict.fromkeys(COLUMNS.values()))
    rows = [["Name", "Release", "Python", *columns], ["---"] * (3 + len(columns))]
    rows += [_row(name, result, columns) for name, result in results.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
