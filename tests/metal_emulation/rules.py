"""What Metal's compiler refuses and a C++ compiler would let through, found in the text."""

import re

from tests.metal_emulation.errors import EmulationError

SPACE = r"\b(?:device|constant|thread|threadgroup)\b"
_BUILTIN_TYPES = (
    r"auto|void|bool|size_t|u?int\d+_t|b?float16_t|(?:u?char|u?short|u?int|u?long|half|b?float)[234]?"
    r"|atomic_u?int|simdgroup_\w+8x8"
)
_FORBIDDEN = {
    r"\b(?:double|long long|goto|new|delete|try|throw|virtual|typeid|dynamic_cast|concept|consteval)\b"
    r"|\bstd::": "Metal lacks this part of C++",
    r"\b(?:kernel|vertex|fragment)\b": "this word is reserved",
    rf"{SPACE}\s*[=;,)\[.+\-/<>]": "this word is reserved",
    r"(?:[=(,]|\breturn)\s*\[[^\[\]]*\]\s*[({]": "Metal 3.1 has no lambdas",
    r"cooperative_tensor\s*<[^;]*?(?<!remove_addrspace_t<)\bdecltype": (
        "from Metal 4.1 this decltype needs metal::remove_addrspace_t"
    ),
}


def without_comments(text):
    """The text with its lines where they were."""
    return re.sub(r"//[^\n]*|/\*.*?\*/", lambda found: "\n" * found[0].count("\n"), text, flags=re.DOTALL)


def enforce(text):
    """Raise for the first rule that a generated source breaks."""
    code = re.sub(r"^\s*#.*|\[\[.*?\]\]", "", without_comments(text), flags=re.MULTILINE)
    for pattern, why in _FORBIDDEN.items():
        if found := re.search(pattern, code):
            _refuse(why, found[0])
    _check_pointers(code)
    _check_scopes(code)


def _refuse(why, excerpt):
    raise EmulationError(f"error: {why}: {' '.join(excerpt.split())}")


def _check_pointers(code):
    declared = set(re.findall(r"\b(?:struct|class|typename|using)\s+(\w+)", code))
    types = "|".join([_BUILTIN_TYPES, *declared])
    qualifiers = rf"((?:(?:const|volatile|{SPACE})\s+)*)"
    pointee = rf"(?:\w+::)*\b(?:{types})\b(?:<[^;(){{}}]*?>)?(?:\s+const)?"
    declarator = r"\s*(?:[*&](?!&)|\(\s*[*&]\w+\))"
    for found in re.finditer(qualifiers + pointee + declarator, code):
        if not re.search(SPACE, found[1]):
            _refuse("a pointer or reference needs an address space", found[0])


def _check_scopes(code):
    scopes = ["namespace"]
    for statement, end in re.findall(r"([^;{}]*)([;{}])", code):
        statement = re.sub(r"\btemplate\s*<[^<>]*>", "", statement)
        outside = scopes[-1] != "function"
        if end == "}":
            scopes.pop()
        elif end == "{":
            kind = re.match(r"\s*(namespace|struct|class)\b", statement)
            if not kind and scopes[-1] in ("struct", "class") and _lacks_thread(statement):
                _refuse("from Metal 4.1 a member function needs an address space", statement)
            scopes.append(kind[1] if kind else "function")
        elif outside and _is_global(statement, scopes[-1]) and not re.search(r"\bconstant\b", statement):
            _refuse("a variable outside a function must be constant", statement)


def _lacks_thread(head):
    return "(" in head and not re.search(rf"\bstatic\b|\)\s*(?:const\s+)?{SPACE}", head)


def _is_global(statement, scope):
    if "=" not in statement or re.match(r"\s*(?:using|static_assert)\b", statement):
        return False
    return scope == "namespace" or re.search(r"\bstatic\b", statement) is not None
