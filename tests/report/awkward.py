"""Text that some format would act on."""

from tests.result.made import ENVIRONMENT, result, trial, untimed

NAMES = [
    "[bold red]x[/]",
    "a|b\\|c",
    "`code` **bold** _it_ ~~no~~ $x$",
    "<script>document.title='ran'</script>",
    '"><img src=x onerror="document.title=\'ran\'">',
    "[link](page) ![image](x.png) &amp;",
    "=1+1",
    "融合" * 30,
]
ERROR = "=SUM(A1)\n\n</pre></details><script>x</script> ]]>\n| a | b |\n\x1b[2J\x00\r\u202e@someone"


def awkward_result():
    warnings = [{"code": "c", "message": "1. <i>warned</i> @someone"}]
    return result(
        *(trial(name, group="=op", params={"<k>": name}, warnings=warnings) for name in NAMES),
        untimed("broken\nname\x1b[31m", error=ERROR),
        environment=ENVIRONMENT | {"cuda": {"device_name": "- <u>card</u>"}},
        selection={"target": "<h1>bench</h1>.py"},
    )
