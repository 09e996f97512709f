import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from copilot.command.placeholders import Command
from copilot.formats.types import Signature

SIGNATURE = Signature.parse(
    {"v": "str", "n": "int", "f": "file", "xs": "list[int]", "maybe": "optional[file]"}, {"out": "file"}
)
SHELLS = [["sh"], ["bash"]] + [
    shell for shell in (["dash"], ["zsh"], ["ksh93"], ["mksh"], ["busybox", "sh"]) if shutil.which(shell[0])
]
AWKWARD = [
    *("a b", "it's", "$(touch x)", "`touch x`", "{{index}}", "-rf", "*", "a\nb\n", "", "\\", '"', "é  ü"),
    *("'; touch x; '", '"; touch x; "', "a[$(touch x)]", "\nEOF\ntouch x", "$HOME", "~", "${_arraynode_0}"),
]
# Each prints the value between angle brackets.
SCRIPTS = [
    "printf '<%s>' {{v}}",
    "printf %s '<{{v}}>'",
    'printf %s "<{{v}}>"',
    "printf %s \"$(printf '<%s>' {{v}})\"",
    'printf %s "$(printf %s "$(printf %s \'<{{v}}>\')")"',
    "printf %s \"$(case a in b) ;; a) printf '<%s>' {{v}};; esac)\"",
    'printf %s "$(case a in (a) printf "<";; esac){{v}}>"',
    "# it's {{v}}\nx={{v}}; printf '<%s>' \"$x\"",
    'e=; printf %s "<$e{{v}}${e:-}>"',
    'printf %s "$(cat <<EOF\n<{{v}}>\nEOF\n)"',
    ": <<'EOF'\nit's\nEOF\nprintf '<%s>' {{v}}",
    "f() { printf '<%s>' {{v}}; }; (f)",
    ": \\' \"'\" '\"' $((1 << 2)) $# a#b `echo a`; printf '<%s>' \\\n{{v}}",
    "for x in {{v}}; do printf '<%s>' \"$x\"; done",
    'sh -c \'printf "<%s>" "$1"\' sh {{v}}',
    'export x={{v}}; eval \'printf "<%s>" "$x"\'',
]


def render(argv, outputs_dir="/out", **values):
    return Command(argv, SIGNATURE).render(values, index=7, outputs_dir=outputs_dir)


def run(argv, cwd=None, **values):
    return subprocess.run(render(argv, **values), cwd=cwd, stdout=subprocess.PIPE, check=True).stdout.decode()


@pytest.mark.parametrize("shell", SHELLS, ids=" ".join)
@pytest.mark.parametrize("script", SCRIPTS)
def test_awkward_values_reach_a_script_unchanged(shell, script, tmp_path):
    for value in AWKWARD:
        assert run([*shell, "-c", script], cwd=tmp_path, v=value) == f"<{value}>"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("shell", SHELLS, ids=" ".join)
@settings(max_examples=60)
@given(
    value=st.text("'\"\\$`(){}[]*?;&|<>#!~ \t\n-=aé"), scripts=st.lists(st.sampled_from(SCRIPTS), max_size=4)
)
def test_any_value_reaches_any_mix_of_scripts_unchanged(shell, value, scripts):
    assert run([*shell, "-c", "\n".join(scripts)], v=value) == f"<{value}>" * len(scripts)


@pytest.mark.parametrize(
    "start",
    [
        "/bin/sh -ec",
        "sh -c -e",
        "sh -c --",
        "bash -o pipefail -c",
        "bash --norc -euo pipefail -c",
        "env A=b nice -n 1 timeout 60 sh -c",
    ],
)
def test_the_script_is_found_behind_options_and_wrappers(start):
    assert run([*start.split(), "printf %s {{v}}"], v="a  $(echo b)") == "a  $(echo b)"


@pytest.mark.parametrize("value", AWKWARD)
def test_plain_arguments_are_filled_in_one_pass(value):
    assert render(["echo", "{{v}}", "-{{ v }}{{index}}"], v=value) == ["echo", value, f"-{value}7"]


@pytest.mark.parametrize(
    ("script", "printed"),
    [
        ("echo $(( {{index}} * 2 + {{n}} ))", "11"),
        ("echo `echo {{index}}` $'{{n}}' ${u:-{{index}}}", "7 -3 7"),
        ("cat <<'E'\n{{index}}\nE", "7"),
        ("eval 'echo {{index}}'; sh -c \"echo {{n}}\"", "7\n-3"),
        ("x=a; echo $x{{index}} {5..{{index}}} {{index}}>&1", "a7 5 6 7 7"),
        ("echo \"${{index}}\" ${{v}} '${{v}}'", "$7 $a b $a b"),
        ("echo $(( $(printf %s {{v}} | wc -c) * 2 ))", "6"),
        ("[[ {{v}} == 'a b' && {{index}} -gt 3 ]] && echo yes", "yes"),
        ('a=(x {{v}}); cat <(echo "${a[1]}") - <<< {{v}}', "a b\na b"),
        ("echo {{v}} | awk -v x={{v}} '{print x, $2}' | grep -v python", "a b b"),
        ("case {{v}} in x) ;; {{v}}) echo same;; esac", "same"),
    ],
)
def test_what_is_safe_is_not_refused(script, printed):
    assert run(["bash", "-c", script], v="a b", n=-3) == f"{printed}\n"


@pytest.mark.parametrize(
    "script",
    [
        *("{{v}}", "true; '{{v}}' a", "if {{v}}; then :; fi", "f() { eval {{v}}; }", "trap 'rm {{v}}' EXIT"),
        *(
            "echo $(( {{v}} ))",
            "(( '{{v}}' ))",
            "echo $[{{v}}]",
            "let x={{v}}",
            "a[{{v}}]=1",
            "a=([{{v}}]=1)",
        ),
        *("[[ a && {{v}} -eq 1 ]]", "[ -v {{v}} ]", "declare -i x={{v}}", "export {{v}}", "read {{v}}"),
        *("echo ${x:{{v}}}", "echo `echo {{v}}`", "echo $'{{v}}'", "echo \\{{v}}", "echo >&{{v}}"),
        *("eval echo {{v}}", 'A=b command eval "$(echo {{v}})"', "cat <<'E'\n{{v}}\nE", "cat <<{{v}}\n"),
        *("sh -c 'echo {{v}}'", 'ls | xargs bash -ec "echo {{f.stem}}"', '"$SHELL" -c "echo {{v}}"'),
        *("echo {{v}} | sh", "bash <<< {{v}}", "sh <<E\necho {{v}}\nE", "cat <<E | python3 -\n'{{v}}'\nE"),
        *("python3 -c 'print(\"{{v}}\")'", "awk '/{{v}}/'", "ssh host ls {{v}}", "2>&1 eval {{v}}"),
    ],
)
def test_text_is_refused_where_a_script_would_evaluate_it(script):
    with pytest.raises(ValueError, match=r"^\{\{.*\}\} cannot stay text .*: \w"):
        Command(["bash", "-c", script], SIGNATURE)


@pytest.mark.parametrize(
    "start",
    ["python3.12 -u -c", "uv run python -W error -Ic", "perl -pi -e 1 -e", "perl -lne", "node -p", "fish -c",
     "awk -F :", "timeout 5 awk", "env -S", "su me -c", "ssh -p 22 host ls"],
)  # fmt: skip
def test_text_is_refused_in_the_code_of_other_programs(start):
    with pytest.raises(ValueError, match="pass it as an argument"):
        Command([*start.split(), "f('{{v}}')"], SIGNATURE)


@pytest.mark.parametrize(
    "start",
    ["python -c pass", "python a.py -c", "python -m a -c", "sh a.sh -c", "awk -f a", "grep awk", "ssh"],
)
def test_arguments_that_are_not_code_are_accepted(start):
    assert render([*start.split(), "{{v}}"], v="a b")[-1] == "a b"


def test_numbers_and_plain_output_paths_may_stand_in_code():
    argv = [sys.executable, "-c", "print({{index}} + {{n}}, '{{outputs.out}}')"]
    assert run(argv, n=1) == "8 /out/out\n"
    with pytest.raises(ValueError, match="not safe in code"):
        render(argv, outputs_dir="/it's", n=1)
    with pytest.raises(ValueError, match="not an int"):
        render(argv, n="exit()")


def test_paths_have_parts():
    argv = ["{{f.stem}}", "{{f.name}}", "{{f.parent}}", "{{f.parent.name}}", "{{outputs.out.parent}}"]
    assert render(argv, f="/a/b/c.tar.gz") == ["c.tar", "c.tar.gz", "/a/b", "b", "/out"]


def test_a_list_is_json_and_an_absent_value_is_empty():
    assert render(["x", "{{xs}}", "{{maybe.parent}}"], xs=[1, 2], maybe=None) == ["x", "[1, 2]", ""]


def test_braces_can_be_literal():
    argv = ["{{{{.Id}}", "{{{index}}}", '{"a":{"b":{{index}}}}']
    assert render(argv) == ["{{.Id}}", "{7}", '{"a":{"b":7}}']


@pytest.mark.parametrize("word", ["{{w}}", "{{}}", "{{outputs}}", "{{outputs.x}}", "{{f.ext}}", "{{n.stem}}"])
def test_an_unknown_placeholder_is_named(word):
    with pytest.raises(ValueError, match="unknown placeholder") as refusal:
        Command(["echo", word], SIGNATURE)
    assert word in str(refusal.value)


def test_a_nul_is_refused():
    with pytest.raises(ValueError, match="NUL"):
        render(["echo", "{{v}}"], v="a\0b")


@settings(max_examples=500)
@given(st.lists(st.sampled_from([*"'\"\\$`(){}[]<>|&;#\n a=", "{{v}}", "<<", "case ", "[[ ", "sh ", "-c "])))
def test_any_script_is_refused_or_keeps_the_value_out_of_its_body(pieces):
    try:
        script = render(["sh", "-c", "--", "".join(pieces)], v="VALUE")[3]
    except ValueError:
        return
    assert "VALUE" not in script.removeprefix("_arraynode_0='VALUE'; ")


def test_an_output_that_was_never_declared_names_the_flag():
    with pytest.raises(ValueError, match="declare the output, as with --output"):
        Command(["touch", "{{outputs.txt}}"], Signature({}, {}))
