"""Generators of test data: dated files, contacts, documents and images."""

import os
import subprocess
import zipfile
import zlib
from datetime import datetime
from itertools import batched
from random import Random

from harness import MAGICK

WORDS = "rent lease tenant month notice water garden repair window deposit keys café €".split()
GIVEN_NAMES = "Ada Bo Chen Dara Emil Fatima Goran Hana Ivo Jun Kofi Lena 민수 José".split()
FAMILY_NAMES = "Abe Brandt Costa Diaz Eze Fox Gill Horvat Ito Jensen 김 Müller".split()
LINES_PER_PAGE = 50
SCREEN_WIDTH = 1080
SCREEN_HEIGHT = 2400
RED = b"\xff\x00\x00"
BLUE = b"\x00\x00\xff"
HELVETICA = b"<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>"

DOCX_CONTENT_TYPES = """<?xml version="1.0" encoding="UTF-8"?>
<Types xmlns="http://schemas.openxmlformats.org/package/2006/content-types">
<Default Extension="rels" ContentType="application/vnd.openxmlformats-package.relationships+xml"/>
<Override PartName="/word/document.xml"
 ContentType="application/vnd.openxmlformats-officedocument.wordprocessingml.document.main+xml"/>
</Types>"""
DOCX_RELATIONSHIPS = """<?xml version="1.0" encoding="UTF-8"?>
<Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships">
<Relationship Id="rId1" Target="word/document.xml"
 Type="http://schemas.openxmlformats.org/officeDocument/2006/relationships/officeDocument"/>
</Relationships>"""
DOCX_DOCUMENT = """<?xml version="1.0" encoding="UTF-8"?>
<w:document xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main">
<w:body>{}</w:body></w:document>"""


def generate_sentences(count, rng):
    return [f"Clause {index}: {' '.join(rng.sample(WORDS, 8))}." for index in range(count)]


def generate_datetimes(count, rng):
    """Return unsorted local times in 2025 and 2026 that are at least one minute apart."""
    start = datetime(2025, 1, 1).timestamp()
    minutes = rng.sample(range(2 * 365 * 24 * 60), count)
    return [datetime.fromtimestamp(start + minute * 60) for minute in minutes]


def generate_contacts(count, rng):
    contacts = []
    for number in rng.sample(range(10**7), count):
        name = f"{rng.choice(GIVEN_NAMES)} {rng.choice(FAMILY_NAMES)}"
        contacts.append({"name": name, "number": f"+1555{number:07}"})
    return contacts


def write_file(path, content, mtime=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    if mtime:
        os.utime(path, (mtime.timestamp(), mtime.timestamp()))


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def write_docx(path, lines):
    # Each paragraph has two runs that split a word, as in files that Word saves.
    run = '<w:r><w:t xml:space="preserve">{}</w:t></w:r>'
    paragraphs = [f"<w:p>{run.format(line[:3])}{run.format(line[3:])}</w:p>" for line in lines]
    members = {
        "[Content_Types].xml": DOCX_CONTENT_TYPES,
        "_rels/.rels": DOCX_RELATIONSHIPS,
        "word/document.xml": DOCX_DOCUMENT.format("".join(paragraphs)),
    }
    write_zip(path, members)


def build_pdf_objects(pages, font):
    """Return the objects, numbered from 1. The text is compressed, so only a parser finds it."""
    kids = b" ".join(b"%d 0 R" % (4 + 2 * index) for index in range(len(pages)))
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R >>",
        b"<< /Type /Pages /Kids [%s] /Count %d /MediaBox [0 0 595 842] >>" % (kids, len(pages)),
        font,
    ]
    for operators in pages:
        stream = zlib.compress(f"BT /F 10 Tf 14 TL 40 800 Td {operators} ET".encode("cp1252"))
        page = b"<< /Type /Page /Parent 2 0 R /Resources << /Font << /F 3 0 R >> >>"
        objects.append(page + b" /Contents %d 0 R >>" % (len(objects) + 2))
        dictionary = b"<< /Length %d /Filter /FlateDecode >>" % len(stream)
        objects.append(dictionary + b"\nstream\n" + stream + b"\nendstream")
    return objects


def build_pdf(pages, font=HELVETICA):
    """Each of `pages` is a string of PDF text operators."""
    objects = build_pdf_objects(pages, font)
    body = b"%PDF-1.4\n"
    xref = b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for object_id, content in enumerate(objects, 1):
        xref += b"%010d 00000 n \n" % len(body)
        body += b"%d 0 obj\n%s\nendobj\n" % (object_id, content)
    trailer = b"trailer\n<< /Size %d /Root 1 0 R >>\n" % (len(objects) + 1)
    return body + xref + trailer + b"startxref\n%d\n%%%%EOF\n" % len(body)


def write_pdf(path, lines):
    pages = batched([f"({line}) '" for line in lines], LINES_PER_PAGE, strict=False)
    path.write_bytes(build_pdf([" ".join(page) for page in pages]))


def run_magick(*args, stdin=b""):
    return subprocess.check_output([MAGICK, *args], input=stdin)


def build_image(image_format, width, height, *magick_options, noise_rows=0):
    """Return an image with a red top and a blue bottom, separated by incompressible noise."""
    red_rows = (height - noise_rows) // 2
    blue_rows = height - noise_rows - red_rows
    noise = Random(1).randbytes(3 * width * noise_rows)
    header = f"P6 {width} {height} 255\n".encode()
    ppm = header + RED * width * red_rows + noise + BLUE * width * blue_rows
    return run_magick("ppm:-", *magick_options, f"{image_format}:-", stdin=ppm)


def build_screenshot(image_format, *magick_options):
    """Return a `build_image` result that takes 1.5 MB as a PNG."""
    return build_image(image_format, SCREEN_WIDTH, SCREEN_HEIGHT, *magick_options, noise_rows=460)


def get_image_size(image):
    width, height = run_magick("identify", "-format", "%w %h", "-", stdin=image).split()
    return int(width), int(height)


def get_corner_colors(image):
    """Return the top-left and bottom-right colors over white, each channel rounded to 0 or 255."""
    options = ["-background", "white", "-flatten", "-scale", "8x8!", "-depth", "8"]
    pixels = run_magick("-", *options, "rgb:-", stdin=image)
    rounded = bytes(255 * round(value / 255) for value in pixels)
    return [rounded[:3], rounded[-3:]]
