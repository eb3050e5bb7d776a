"""The template language against Jinja, set up as transformers sets it up."""

import itertools

import pytest
from support.text_probe import ask
from transformers.utils.chat_template_utils import render_jinja_template

VARIABLES = {
    "s": " Héllo, wörld\u00a0\n",
    "xs": [3, 1, 2],
    "d": {"b": 1, "A": [None, True, 1.0], "items": "own", "e": {}},
    "people": [{"name": "b", "age": 3}, {"name": "A", "age": 0, "pet": {"kind": "cat"}}],
}

EXPRESSIONS = r"""
1 + 2 * 3 - 4 / 8, 7 // 2, -7 // 2, -7 % 3, 7 % -3, 2 ** 10, 2 ** -1, 7.5 // 2, -7.5 % 2, true + 1
1e16, 1e15, 0.0001, 0.00001, 1.5e300, 0.1 + 0.2, 100.0, -xs[0], - - 1, 2 * 3 ~ 4
'a' ~ 1 ~ none ~ missing ~ [1], 'ab' * 2, 2 * [0], 'x' * -1, xs + [4], (1,) + (2,), (), 'a' "b"
1 < 2 < 3, 1 < 3 < 2, 1 == 1.0, 'a' <= 'b', xs == [3, 1, 2], d == d, (1,) == [1], none == missing
0 or 'x', '' and 1, not xs, not 1 in xs, 5 not in xs, 'b' in d, 'wö' in s, 1 in missing
'a' if xs else 'b', 1 if false else 2 if false else 3, ('a' if false) ~ 'b'
xs[-1], xs[7] is defined, xs.0, s[2], s[-3:], s[::-1], s[1:8:3], xs[5:], xs[-9:2], xs[2:0:-1], xs[:]
d.b, d['A'][2], d['items'], d.nothing is defined, none.x is defined, d.e['keys'] is defined
d.get('b'), d.get('z'), d.get('z', 5), d.keys() | list, d.values() | list, d.items() | list
s.strip(), s.lstrip(), s.rstrip('\n\xa0d'), s.split(), s.split('l')
s.split('l', 1), s.split(none, 1)
s.upper(), s.lower(), s.title(), 'éA b'.capitalize(), s.replace('l', 'LL', 2), '-'.join(['a', 'b'])
s.startswith(' H'), s.endswith(('x', '\n')), s | length, s | trim, missing | trim, none | trim
"it's", 'say "x"', 'both \' "', '\t\x00\u200b\U0001f600\101\\ \q', {'k': {1: none}}
d | tojson, d | tojson(indent=2), d | tojson(sort_keys=true, separators=(',', ':'))
{1: []} | tojson
'é😀\x7f\x01\b"' | tojson, 'é😀\x7f' | tojson(ensure_ascii=true), xs | tojson(indent='\t')
missing | default('x'), '' | default('x'), '' | d('x', true), none | default('x'), missing | default
xs | first, xs | last, [] | first is defined, xs | sort, xs | sort(reverse=true)
xs | reverse | list
xs | join, xs | join(', '), people | join('/', attribute='name'), d | list
'ab' | list, 'ab' | reverse
people | map(attribute='name') | list, people | map(attribute='pet.kind', default='-') | list
['a'] | map('upper') | list, xs | select('odd') | list, xs | reject('gt', 1) | list
[0, 1] | select | list
people | selectattr('age') | list, people | rejectattr('name', 'equalto', 'b') | list
not ([] | select)
people | sort(attribute='name'), d | dictsort, d | items | list, ['a', 'A', 'b'] | unique | list
'3' | int, '3.9' | int, 'x' | int(7), 2.9 | int, '2.5' | float, 1 | string
'a\n\nb' | indent(2, true)
1 is number, true is integer, 1.0 is float, true is boolean, 0 is false, d is mapping, 1 is iterable
missing is iterable, missing is sequence, s is sequence, 4 is divisibleby 2
1 is in xs, 1 is not none
range(0) | list, range(3, 1) | list, range(1, 3, -2) | list, range(1, 8, 3) | list
range(3) | list, range(5, 0, -2) | list, dict(a=1), namespace(d).b, strftime_now('%Y') | length
""".strip().splitlines()

STATEMENTS = [
    "{% for x in xs %}{{ loop.index, loop.revindex0, loop.first, loop.last, loop.length }}"
    "{{ loop.previtem }}{{ loop.nextitem }}{% endfor %}",
    "{% for k, v in d.items() if v %}{{ loop.index0 }}{{ k }}{% else %}none{% endfor %}",
    "{% for x in missing %}a{% else %}b{% endfor %}",
    "{% for x in xs %}{% if x == 3 %}{% continue %}{% elif x == 2 %}{% break %}{% endif %}"
    "{{ x }}{% endfor %}",
    "{% set a = 1 %}{% for x in xs %}{{ a }}{% set a = a + x %}{{ a }}{% endfor %}{{ a }}{{ x }}",
    "{% set n = namespace(a=0) %}{% for x in xs %}{% set n.a = n.a + x %}{% endfor %}{{ n.a }}",
    "{% for a in xs %}{% for b in xs %}{{ loop.index }}{% endfor %}{{ loop.index }}{% endfor %}",
    *(
        f"{{% set n = namespace(done=false) %}}{{% for x in {items} %}}{{% if {guard} %}}{body}"
        "{% endif %}{% endfor %}{{ n.done }}"
        for items, guard, body in [
            ("xs", "not n.done", "{{ x }}{% set n.done = x == 1 %}"),
            ("xs", "n.done", "{% elif x %}{{ x }}{% set n.done = x == 1 %}"),
            ("xs", "n.done", "a{% else %}b{% set n.done = true %}"),
            ("xs", "not n.done", "a{% set n.done = true %}{% else %}b"),
            ("xs", "not n.done", "{{ x }}{% set n = {'done': true} %}"),
            ("xs", "loop.last", "{{ x }}"),
            ("people", "x.pet", "{{ x.name }}"),
        ]
    ),
    "{% set a, b = 1, 2 %}{% set c %}{{ a }}-{% set b = 3 %}{% endset %}{{ c ~ b }}",
    "{% macro f(n, by=1) %}{{ n }}{{ f(n - by, by=by) if n > 0 }}{{ g }}{% endmacro %}"
    "{% set g = '.' %}{{ f(2) }}{{ f(4, 2) | length }}",
    "{% generation %}{% set a = 1 %}{{ a }}{% endgeneration %}{{ a }}",
    "{{ {'a': {'b': '}}'}} }} {# {{ x }} #} { {{ '{%' }}\r\nb\rc\n\n",
]

MISTAKES = {
    "{{ missing.x }}": "line 1: cannot look inside the undefined 'missing'",
    "\n\n{{ 'a' + none }}": "line 3: cannot apply '+' to a string and none",
    "{{ 1 / 0 }}": "division by zero",
    "{{ raise_exception('No system role') }}": "No system role",
    "{{ xs | sideways }}": "the filter 'sideways' is not supported",
    "{{ xs.append(1) }}": "the method 'append' is not supported on a list",
    "{% set d.b = 1 %}": "cannot set an attribute of a mapping",
    "{% for a, b in [[1]] %}{% endfor %}": "cannot unpack",
    "{% include 'x' %}": "the tag 'include' is not supported",
    "{% break %}": "the tag 'break' is not supported here",
    "{% if xs %}": "'endif' is missing",
    "{{ 'open }}": "a string is not closed",
    "{{ range(10 ** 9) }}": "a range has over 100,000 items",
}


def doubling(start, step):
    return (
        f"{{% set n = namespace(v={start}) %}}{{% for _ in range(1000) %}}"
        f"{{% set n.v = {step} %}}{{% endfor %}}{{{{ n.v }}}}"
    )


RUNAWAYS = {
    "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}": "steps",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "levels deep",
    doubling("'x'", "n.v + n.v"): "memory",
    doubling("[]", "[n.v, n.v]"): "levels deep",
    doubling("2", "n.v * n.v"): "64 bits",
    "{{ " + "(" * 10**5 + "}}": "nests too deeply",
    "{{ 1" + " + 1" * 10**5 + " }}": "nests too deeply",
    "{% if 1 %}" * 10**4: "nests too deeply",
}


def ours(sources):
    return ask(".", [{"template": s, "messages": [], "kwargs": VARIABLES} for s in sources])


def theirs(source):
    return render_jinja_template([[]], chat_template=source, **VARIABLES)[0][0]


@pytest.mark.parametrize("source", [f"{{{{ {line} }}}}" for line in EXPRESSIONS] + STATEMENTS)
@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_a_template_renders_as_in_jinja(source):
    assert ours([source]) == [theirs(source)]


def test_white_space_around_tags_is_trimmed_as_in_jinja():
    tags = [f"{{%{a} set x = 1 {b}%}}" for a in ("", "-", "+") for b in ("", "-", "+")]
    tags += ["{{ 1 }}", "{{- 1 -}}", "{# c #}", "{#- c -#}", "{#+ c +#}", "{##}"]
    gaps = ["", " \t", "\n", "a ", " \n \n "]
    sources = [
        before + first + between + second + between
        for before, between in itertools.product(gaps, gaps)
        for first, second in itertools.product(tags, ["{% set y = 1 %}", "{{ 2 }}"])
    ]
    assert ours(sources) == [theirs(source) for source in sources]


@pytest.mark.parametrize(("source", "message"), MISTAKES.items())
def test_what_jinja_refuses_is_refused_with_the_reason(source, message):
    with pytest.raises(Exception):  # noqa: B017
        theirs(source)
    assert message in ours([source])[0]["error"]


@pytest.mark.parametrize(("source", "limit"), RUNAWAYS.items(), ids=range(len(RUNAWAYS)))
def test_a_runaway_template_meets_a_limit(source, limit):
    error = ours([source])[0]["error"]
    assert error.startswith("INVALID_ARGUMENT")
    assert limit in error
