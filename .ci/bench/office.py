"""Generators of Excel and PowerPoint files, with only the parts that hold text."""

from itertools import batched

import samples

SCHEMAS = "http://schemas.openxmlformats.org"
RELATIONSHIP_TYPES = f"{SCHEMAS}/officeDocument/2006/relationships"
LINES_PER_SLIDE = 10


def build_relationships(parts):
    """`parts` holds (relationship type, name, XML) tuples. The ids are r0, r1 and so on."""
    elements = "".join(
        f'<Relationship Id="r{index}" Type="{RELATIONSHIP_TYPES}/{kind}" Target="{name}"/>'
        for index, (kind, name, _) in enumerate(parts)
    )
    return f'<Relationships xmlns="{SCHEMAS}/package/2006/relationships">{elements}</Relationships>'


def write_package(path, root_tag, content, parts):
    xml = f'<{root_tag} xmlns:r="{RELATIONSHIP_TYPES}">{content}</{root_tag}>'
    main_part = ("officeDocument", "main.xml", xml)
    members = {name: xml for _, name, xml in [main_part, *parts]}
    members["_rels/.rels"] = build_relationships([main_part])
    members["_rels/main.xml.rels"] = build_relationships(parts)
    samples.write_zip(path, members)


def write_xlsx(path, lines):
    """Column A has `lines`, B is empty, and C has the length of each line."""
    rows = "".join(
        f'<row><c t="s"><v>{index}</v></c><c r="C{index + 1}"><v>{len(line)}</v></c></row>'
        for index, line in enumerate(lines)
    )
    strings = "".join(f"<si><t>{line}</t></si>" for line in lines)
    parts = [
        ("worksheet", "sheet.xml", f"<worksheet><sheetData>{rows}</sheetData></worksheet>"),
        ("sharedStrings", "strings.xml", f"<sst>{strings}</sst>"),
    ]
    write_package(path, "workbook", '<sheets><sheet name="Costs" r:id="r0"/></sheets>', parts)


def write_pptx(path, lines):
    """The numbers in the part names descend, so only the slide list gives the correct order."""
    parts = []
    for index, slide_lines in enumerate(batched(lines, LINES_PER_SLIDE, strict=False)):
        paragraphs = "".join(f"<p><r><t>{line}</t></r></p>" for line in slide_lines)
        parts.append(("slide", f"slide{len(lines) - index}.xml", f"<sld>{paragraphs}</sld>"))
    slide_ids = "".join(f'<sldId r:id="r{index}"/>' for index in range(len(parts)))
    write_package(path, "presentation", f"<sldIdLst>{slide_ids}</sldIdLst>", parts)


DOCUMENT_WRITERS = {
    "pdf": samples.write_pdf,
    "docx": samples.write_docx,
    "xlsx": write_xlsx,
    "pptx": write_pptx,
}
