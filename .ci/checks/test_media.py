"""fs_read on generated images and PDFs, with the real `magick` and `pdftotext`."""

import base64
import shutil
import struct
import unittest
from pathlib import Path
from random import Random

from harness import Gateway, ToolResult
from samples import (
    BLUE,
    LINES_PER_PAGE,
    RED,
    SCREEN_HEIGHT,
    SCREEN_WIDTH,
    build_image,
    build_pdf,
    build_screenshot,
    generate_sentences,
    get_corner_colors,
    get_image_size,
    run_magick,
    write_pdf,
)

MAX_IMAGE_BYTES = 700_000
MAX_IMAGE_SIDE = 8000  # a model provider rejects a request that contains a larger image
SUPPORTED_FORMATS = ("png", "jpeg", "webp")
POPPLER_DATA_DIRECTORY = "/usr/share/poppler"


def add_exif_orientation(jpeg, orientation):
    entry = struct.pack(">HHIHxx", 0x0112, 3, 1, orientation)  # tag, type SHORT, count, value
    exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 1) + entry + bytes(4)
    return jpeg[:2] + b"\xff\xe1" + struct.pack(">H", len(exif) + 2) + exif + jpeg[2:]


class MediaTestCase(unittest.TestCase):
    def setUp(self):
        gateway = self.enterContext(Gateway())
        self.root = gateway.root
        self.bin_directory = gateway.bin_directory
        self.client = gateway.connect_http()

    def read_content(self, name, content):
        """Write a file, and return the ToolResult of fs_read, which may be an error."""
        (self.root / name).write_bytes(content)
        params = {"name": "fs_read", "arguments": {"path": name}}
        return ToolResult(self.client.send_request("tools/call", params))


class ImageTest(MediaTestCase):
    def read_image(self, name, content):
        """Return the image from fs_read, and assert that it is within the providers' limits."""
        blocks = self.read_content(name, content).content
        self.assertEqual([block["type"] for block in blocks], ["text", "image"], blocks[0])
        image = base64.b64decode(blocks[1]["data"])

        image_format = run_magick("identify", "-format", "%m", "-", stdin=image).decode().lower()
        self.assertIn(image_format, SUPPORTED_FORMATS)
        self.assertEqual(blocks[1]["mimeType"], f"image/{image_format}")
        self.assertLessEqual(len(image), MAX_IMAGE_BYTES)
        self.assertLessEqual(max(get_image_size(image)), MAX_IMAGE_SIDE)
        self.assertEqual((self.root / name).read_bytes(), content)
        return image

    def assert_resized(self, name, content, aspect_ratio=SCREEN_WIDTH / SCREEN_HEIGHT):
        image = self.read_image(name, content)
        width, height = get_image_size(image)
        self.assertGreaterEqual(max(width, height), 1000)
        self.assertAlmostEqual(width, height * aspect_ratio, delta=2)
        self.assertEqual(get_corner_colors(image), [RED, BLUE])

    def test_large_image_is_resized(self):
        images = {
            "screen.png": build_screenshot("png"),
            "screen.jpg": build_screenshot("jpeg", "-quality", "100"),
            "screen.webp": build_screenshot("webp", "-define", "webp:lossless=true"),
            "screen.heic": build_screenshot("heic", "-quality", "90"),
        }
        self.assertAlmostEqual(len(images["screen.png"]), 1_500_000, delta=100_000)
        for name, content in images.items():
            with self.subTest(name):
                self.assertGreater(len(content), MAX_IMAGE_BYTES)
                self.assert_resized(name, content)

    def test_tall_image_is_resized(self):
        for image_format in SUPPORTED_FORMATS:
            with self.subTest(image_format):
                content = build_image(image_format, 600, 15_000)
                self.assertLess(len(content), MAX_IMAGE_BYTES)
                self.assert_resized(f"tall.{image_format}", content, 600 / 15_000)

    def test_long_screenshot_stays_legible(self):
        width, _ = get_image_size(self.read_image("long.png", build_image("png", 1080, 12_000)))
        self.assertGreater(width, 450)

    def test_pixel_count_is_bounded(self):
        width, height = get_image_size(self.read_image("a.png", build_image("png", 3000, 3000)))
        self.assertLessEqual(width * height, 2_500_000)

    def test_small_image_is_unchanged(self):
        for image_format in SUPPORTED_FORMATS:
            with self.subTest(image_format):
                content = build_image(image_format, 200, 200)
                self.assertEqual(self.read_image(f"small.{image_format}", content), content)

    def test_small_heic_is_converted(self):
        image = self.read_image("small.heic", build_image("heic", 200, 200))
        self.assertEqual(get_corner_colors(image), [RED, BLUE])

    def test_exif_orientation_is_applied(self):
        rotated = build_screenshot("jpeg", "-rotate", "-90", "-quality", "100")
        self.assert_resized("photo.jpg", add_exif_orientation(rotated, 6))

    def test_transparency_does_not_become_black(self):
        drawing = run_magick("-size", "100x5000", "xc:black", "xc:none", "-append", "png32:-")
        black = bytes(3)
        top, bottom = get_corner_colors(self.read_image("drawing.png", drawing))
        self.assertEqual(top, black)
        self.assertNotEqual(bottom, black)

    def test_file_name_is_not_interpreted(self):
        self.assert_resized("screen [2] 100%d.jpg", build_screenshot("png"))

    def test_corrupt_image_has_no_install_hint(self):
        result = self.read_content("a.png", build_screenshot("png")[:40] + bytes(MAX_IMAGE_BYTES))
        self.assertEqual([block["type"] for block in result.content], ["text"])
        self.assertNotIn("pkg install", result.text)


class PdfTest(MediaTestCase):
    def setUp(self):
        super().setUp()
        self.path = self.root / "-report 1.pdf"
        self.lines = generate_sentences(20 * LINES_PER_PAGE, Random(1))
        write_pdf(self.path, self.lines)

    def test_text_is_paged(self):
        pages = self.client.read_pages("fs_read", path=self.path.name)
        self.assertGreater(len(pages), 1)
        self.assertEqual("".join(pages).split(), " ".join(self.lines).split())

    def test_corrupt_pdf_has_no_install_hint(self):
        result = self.read_content("a.pdf", self.path.read_bytes()[:60] + bytes(100))
        self.assertTrue(result.is_error, result.text)
        self.assertNotIn("pkg install", result.text)

    def test_table_keeps_columns(self):
        columns = {
            40: ["Description", "Salary", "Rent"],
            250: ["Paid out", "", "800.00"],
            400: ["Paid in", "2000.00", ""],
        }
        operators = [
            f"1 0 0 1 {x} {700 - 14 * row} Tm ({text}) Tj"
            for x, cells in columns.items()
            for row, text in enumerate(cells)
        ]
        result = self.read_content("statement.pdf", build_pdf([" ".join(operators)]))
        header, salary, rent = result.text.splitlines()[1:4]
        self.assertAlmostEqual(salary.index("2000.00"), header.index("Paid in"), delta=2)
        self.assertAlmostEqual(rent.index("800.00"), header.index("Paid out"), delta=2)

    def test_empty_pages_are_reported(self):
        result = self.read_content("a.pdf", build_pdf(["(one) Tj", "", "(three) Tj", ""]))
        self.assertIn("[2, 4]", result.metadata["warning"])

    def test_missing_language_pack_is_reported(self):
        if Path(POPPLER_DATA_DIRECTORY).exists():  # an empty mount simulates a host without it
            sandbox = f"bwrap --dev-bind / / --tmpfs {POPPLER_DATA_DIRECTORY}"
            wrapper = self.bin_directory / "pdftotext"
            wrapper.write_text(f'#!/bin/sh\nexec {sandbox} {shutil.which("pdftotext")} "$@"\n')
            wrapper.chmod(0o755)
        font = b"""<< /Type /Font /Subtype /Type0 /BaseFont /A /Encoding /UniGB-UCS2-H
            /DescendantFonts [<< /Type /Font /Subtype /CIDFontType0 /BaseFont /A
            /CIDSystemInfo << /Registry (Adobe) /Ordering (GB1) /Supplement 0 >> >>] >>"""
        result = self.read_content("a.pdf", build_pdf(["<5408540C> Tj"], font))
        self.assertIn("poppler-data", result.text)

    def test_wrapped_phrase_is_found(self):
        write_pdf(self.path, ["The notice", "period is one month."])
        params = {"name": "fs_find", "arguments": {"text": "notice period"}}
        result = ToolResult(self.client.send_request("tools/call", params))
        self.assertIn(f"{self.path.name}:1:The notice period", result.text)
