"""Writes docs/api.md from the docstrings: `python docs/make_api.py`.

griffe reads the source without importing it, so no framework has to be installed.
"""

import re
import sys
import textwrap
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "api.md"
INTRODUCTION = """# API reference

`python docs/make_api.py` writes this page from the docstrings. It leaves out internal names, the hooks that only a
framework calls, and the type annotations, which are in the source.

In shapes, B counts the images of a batch, N its rows, and J keypoints. I counts a dataset's images, K its categories
and G its ground-truth annotations (GTs). T counts IoU thresholds, R recall points, A area ranges, and M the entries of
`max_dets`, which are also called caps. A cell is one category in one image, and D counts its detections."""

# Users call these, in roughly this order. The rest of `gpucoco.__all__` is results and errors.
CALLED = {
    "Evaluating": ["evaluate", "StreamingEvaluator", "Params", "MemoryBudget"],
    "Input": ["Dataset", "Detections", "Targets", "Frame", "data.batches.Batch", "io.BoxFolder", "export"],
    "Label maps": ["SemanticEvaluator", "PanopticEvaluator", "Segments", "evaluate_semantic", "evaluate_panoptic"],
    "Analysis": ["analyses.Analyses", "label_maps.analyses.MapAnalyses", "compare", "profiling.time_stages"],
}
NEVER_CONSTRUCTED = {"Analysable", "Analyses", "Batch", "Dataset", "MapAnalyses"}

# These have no underscore because other modules of the package use them.
INTERNAL = {
    "Batch": "COLUMNS DICT_KEYS KIND error field_name record_name",
    "Dataset": "categories check_fields images poses position_of_file scored_boxes",
    "Detections": "COLUMNS DICT_KEYS KIND",
    "Params": "dataset_fields geometry",
    "Summary": "figures",
    "Targets": "COLUMNS DICT_KEYS KIND",
}


def public_objects(module):
    """The classes and functions of a module's `__all__`, or else those that it defines."""
    members = (module.members[name] for name in module.exports or module.members if not name.startswith("_"))
    chosen = (member for member in members if module.exports or not member.is_alias)
    return [each for each in map(resolved, chosen) if each.is_class or each.is_function]


def resolved(member):
    return member.final_target if member.is_alias else member


def read_sections(package):
    """{heading: objects}, in the page's order."""
    sections = {heading: [resolved(package[name]) for name in names] for heading, names in CALLED.items()}
    called = [each for objects in sections.values() for each in objects]
    others = [each for each in public_objects(package) if each not in called]
    results = [each for each in others if each.module.path != "gpucoco.errors"]
    sections["Results"] = sorted([*results, package["analyses.Cell"]], key=lambda each: each.name != "Summary")
    sections["Errors"] = sorted((each for each in others if each not in results), key=lambda each: each.lineno)
    sections["gpucoco.distributed"] = [package["distributed"][name] for name in ("snapshot", "gather", "fail_together")]
    for name in ("torch", "compat", "compat.mask"):
        sections[f"gpucoco.{name}"] = public_objects(package[name])
    sections["gpucoco.integrations"] = [package["integrations.analysable.Analysable"]]
    for name, module in sorted(package["integrations"].modules.items()):
        if name not in ("analysable", "ultralytics_batches"):
            sections[module.path] = public_objects(module)
    return sections


def text_of(thing):
    return thing.docstring.value if thing.docstring else ""


def parameters(thing):
    return [each for each in thing.parameters if each.name not in ("self", "cls") and not each.name.startswith("_")]


def signature(thing):
    """The parameters as a call has them, without annotations. A default that takes computing is left to the text."""
    parts = []
    for each in parameters(thing):
        kind = each.kind.name
        if kind == "keyword_only" and not any(part.startswith("*") for part in parts):
            parts.append("*")
        default = "" if each.default is None else f"={'...' if 'np.' in str(each.default) else each.default}"
        stars = {"var_positional": "*", "var_keyword": "**"}.get(kind)
        parts.append(stars + each.name if stars else each.name + default.replace("'", '"'))
    return f"({', '.join(parts)})"


class Reference:
    """The page's text, and what the docstrings leave unexplained."""

    def __init__(self, root=ROOT):
        self.sections = read_sections(griffe.load("gpucoco", search_paths=[root], try_relative_path=False))
        self.headings = {each: heading for heading, objects in self.sections.items() for each in objects}
        self.by_name = {each.name: each for each in reversed(self.headings)}

    def title(self, thing):
        """Outside the main package a name has its module's too, since several modules have the same names."""
        heading = self.headings[thing]
        module = heading.rpartition(".")[2] if "." in heading else ""
        return f"{module}.{thing.name}" if module else thing.name

    def link(self, thing, label=None):
        anchor = "errors" if self.headings[thing] == "Errors" else self.title(thing).lower().replace(".", "")
        return f"[`{label or thing.name}`](#{anchor})"

    def mirrors(self, thing):
        """Whether it has another library's interface, whose manual explains the positional arguments."""
        return self.headings[thing].startswith(("gpucoco.compat", "gpucoco.integrations", "gpucoco.torch"))

    def is_hook(self, thing):
        """Whether a framework, and not the user, calls its methods."""
        return self.headings[thing].startswith("gpucoco.integrations.")

    def listed_bases(self, thing):
        return [base for base in thing.mro() if base in self.headings] if thing.is_class else []

    def members(self, thing):
        """Its methods and attributes, with those that it inherits from classes which are not on the page."""
        if not thing.is_class or self.is_hook(thing):
            return []
        elsewhere = {owner for base in self.listed_bases(thing) for owner in (base, *base.mro())}
        hidden = INTERNAL.get(thing.name, "").split()
        found = {}
        for owner in (thing, *thing.mro()):
            for name, member in owner.members.items():
                if owner not in elsewhere and not name.startswith("_") and name not in hidden and not member.is_alias:
                    found.setdefault(name, member)
        return list(found.values())

    def is_constructed(self, thing):
        return self.headings[thing] not in ("Results", "Errors") and thing.name not in NEVER_CONSTRUCTED

    # Checking

    def gaps(self):
        """A line for each public name, member or argument that no docstring explains."""
        for thing in self.headings:
            if not thing.docstring:
                yield f"{thing.path} has no docstring"
            if (thing.is_function or self.is_constructed(thing)) and not self.is_hook(thing):
                yield from self._unexplained_arguments(thing, thing)
            for member in self.members(thing):
                if member.is_function and member.docstring:
                    yield from self._unexplained_arguments(member, thing)
                elif member.is_function or "property" in member.labels:
                    if not member.docstring and not self._explains([thing], member.name):
                        yield f"{member.path} has no docstring"
                elif not self.mirrors(thing) and not self._explains([thing, member.parent], member.name):
                    yield f"{member.path} is not in its class's docstring"

    def _unexplained_arguments(self, function, owner):
        """An argument may be explained by the function, by its class, or by something that either refers to."""
        sources = [function, owner, *self.listed_bases(owner)]
        siblings = owner.all_members if owner.is_class else {}
        for word in re.findall(r"`([\w.]+)`", text_of(function) + text_of(owner)):
            head, _, member = word.partition(".")
            if named := siblings.get(head) or self.by_name.get(head):
                sources.append(named.all_members.get(member, named))
        for each in parameters(function):
            matters = each.kind.name == "keyword_only" or not self.mirrors(owner)
            if matters and not self._explains(sources, each.name):
                yield f"{function.path} does not explain its argument {each.name}"

    @staticmethod
    def _explains(sources, name):
        return any(re.search(rf"`{name}\b|^ +{name}:", text_of(each), re.MULTILINE) for each in sources)

    # Writing

    def _prose(self, text, owner):
        """Paragraphs and lists on single lines, with the first mention of each class as a link."""
        seen = {owner.name}

        def linked(word):
            named = self.by_name.get(word[1])
            if named is None or not named.is_class or named.name in seen:
                return word[0]
            seen.add(named.name)
            return self.link(named)

        text = re.sub(r"(?<!\n)\n(?!\n|- ) *", " ", text)
        text = re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", text)
        return re.sub(r"`(\w+)`", linked, text)

    def _docstring(self, thing, owner):
        """Its paragraphs. Arguments and attributes are a table, or a list where they are inside another list."""
        blocks = []
        for section in thing.docstring.parse("google", warnings=False):
            if section.kind.name == "text":
                blocks.append(self._prose(section.value, owner))
            elif section.kind.name == "raises":
                raised = (f"Raises `{each.annotation}`: {each.description}" for each in section.value)
                blocks += [self._prose(line, owner) for line in raised]
            else:
                rows = [(f"`{each.name}`", self._prose(each.description, owner)) for each in section.value]
                kind = "Argument" if section.kind.name == "parameters" else "Attribute"
                as_list = "\n".join(f"- {name}: {text}" for name, text in rows)
                blocks.append(table((kind, "Meaning"), rows) if thing is owner else as_list)
        return blocks

    def _entry(self, thing):
        yield f"### {self.title(thing)}"
        if thing.is_function or (self.is_constructed(thing) and parameters(thing)):
            is_exported = thing.name in thing.package.members or "." in self.headings[thing]
            name = thing.name if is_exported else thing.path
            yield "```text\n" + textwrap.fill(name + signature(thing), 100, subsequent_indent="    ") + "\n```"
        yield from self._docstring(thing, thing)
        if bases := self.listed_bases(thing):
            yield f"It has the members of {self.link(bases[0])} too."
        documented = [member for member in self.members(thing) if member.docstring]
        if properties := [member for member in documented if not member.is_function]:
            rows = [(f"`{each.name}`", " ".join(self._docstring(each, thing))) for each in properties]
            yield table(("Property", "Meaning"), rows)
        for method in (member for member in documented if member.is_function):
            note = ", called on the class" if method.labels & {"classmethod", "staticmethod"} else ""
            text = textwrap.indent("\n\n".join(self._docstring(method, thing)), "  ")
            yield f"- **`{method.name}{signature(method)}`**{note}<br>\n{text}"

    def _section(self, heading, objects):
        yield f"## {heading}"
        if heading == "Errors":
            rows = [(f"`{e.name}`", ", ".join(f"`{base}`" for base in e.bases), text_of(e)) for e in objects]
            yield table(("Class", "Derives from", "Meaning"), rows)
        else:
            yield from (block for each in objects for block in self._entry(each))

    def page(self):
        contents = [
            (f"[{heading}](#{heading.lower().replace('.', '')})", ", ".join(map(self.link, objects)))
            for heading, objects in self.sections.items()
        ]
        sections = (block for heading, objects in self.sections.items() for block in self._section(heading, objects))
        return "\n\n".join([INTRODUCTION, table(("Section", "Names"), contents), *sections]) + "\n"


def table(header, rows):
    lines = [" | ".join(re.sub(r"\s+", " ", cell).replace("|", r"\|") for cell in row) for row in (header, *rows)]
    lines.insert(1, " | ".join(["---"] * len(header)))
    return "\n".join(f"| {line} |" for line in lines)


if __name__ == "__main__":
    reference = Reference()
    if gaps := list(reference.gaps()):
        sys.exit("\n".join(gaps))
    PAGE.write_text(reference.page(), encoding="utf-8", newline="\n")
