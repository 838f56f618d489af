"""The `chores` part: calls and bytes per task, through the official Python client.

The bytes are those that a model writes and reads: the tool name, the arguments and the content.
`structuredContent`, which server-filesystem fills with a duplicate, is not counted.

Each chore function writes its inputs below `agent.root`, does the task with the fewest calls that
the agent's server allows, and verifies the outcome. A gateway's change is then undone by one call.
"""

import base64
import json
import os
import re
import shutil
import struct
import zlib
from datetime import datetime
from functools import partial
from pathlib import PurePath
from random import Random

import samples
from harness import (
    DRIVERS_DIRECTORY,
    SDK2_PYTHON,
    Gateway,
    SdkClient,
    build_npm_command,
    build_stdio_entry,
)
from office import DOCUMENT_WRITERS

SEED = 2027  # both servers get identical files
SIZE_UNITS = {"B": 1, "KB": 2**10, "MB": 2**20}  # as printed by server-filesystem


class Agent(SdkClient):
    """Counts calls and bytes. `gateway` is None if the server is server-filesystem."""

    def __init__(self, server_entry, root, gateway=None):
        driver_argv = [SDK2_PYTHON, DRIVERS_DIRECTORY / "python_client.py", "session"]
        super().__init__(driver_argv, server_entry)
        self.root = root
        self.gateway = gateway

    def send_request(self, method, params):
        if self.call_count == 0:
            self.initial_tree = snapshot_tree(self.root)
        result = super().send_request(method, params)
        self.call_count += 1
        self.byte_count += len(json.dumps(params, separators=(",", ":")))
        for block in result["content"]:
            self.byte_count += len(block["text" if block["type"] == "text" else "data"].encode())
        return result

    def run_chore(self, chore):
        """Run `chore` in an empty root. Return the formatted counts, which exclude the undo."""
        shutil.rmtree(self.root)
        self.root.mkdir()
        self.call_count = 0
        self.byte_count = 0
        chore(self, Random(SEED))
        counts = f"{self.call_count:5,} {self.byte_count:10,}"
        if not self.gateway or snapshot_tree(self.root) == self.initial_tree:
            return counts
        self.call_tool("fs_undo", change="last")
        assert snapshot_tree(self.root) == self.initial_tree, "the undo did not restore the tree"
        return f"{counts} undone"


def snapshot_tree(root):
    """Map each path outside the trash to its mtime and checksum, or to None for a directory."""
    return {
        path: (path.stat().st_mtime_ns, zlib.crc32(path.read_bytes())) if path.is_file() else None
        for path in root.rglob("*")
        if not path.is_relative_to(root / ".trash")
    }


def read_tree(directory):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def write_tree(directory, count, rng):
    """Write `count` different files in nested directories. Return them as `read_tree` does."""
    for index in range(count):
        name = f"{index % 5}/{index % 3}/{index}.{rng.choice(['pdf', 'jpg', 'txt'])}"
        samples.write_file(directory / name, rng.randbytes(1000))
    return read_tree(directory)


def write_sparse_file(path, size_bytes, mtime):
    samples.write_file(path, b"")
    os.truncate(path, size_bytes)
    os.utime(path, (mtime.timestamp(), mtime.timestamp()))


def write_photos(directory, rng):
    """Write 200 files that contain their names. Return (mtime, name) pairs, oldest first."""
    photos = []
    for mtime in samples.generate_datetimes(200, rng):
        name = f"IMG_{rng.randbytes(4).hex()}.jpg"
        samples.write_file(directory / name, name.encode(), mtime)
        photos.append((mtime, name))
    return sorted(photos)


def parse_file_names(result):
    """Return the base names in the gateway's `KIND SIZE TIME PATH` lines."""
    return [PurePath(line.split()[3]).name for line in result.payload.splitlines()]


def fetch_peer_mtimes(agent, directory):
    """Return (mtime, name) pairs, oldest first. Only get_file_info reports an mtime."""
    entries = []
    listing = agent.call_tool("list_directory", path=directory).text
    for name in re.findall(r"\[FILE\] (.*)", listing):
        info = agent.call_tool("get_file_info", path=f"{directory}/{name}").text
        timestamp = re.search(r"modified: (.* GMT[+-]\d+)", info)[1]
        mtime = datetime.strptime(timestamp, "%a %b %d %Y %H:%M:%S GMT%z")
        entries.append((mtime.astimezone(), name))
    return sorted(entries)


def sort_downloads(agent, rng):
    expected = {}
    extensions = {".pdf": "pdf", ".jpg": "jpg", ".JPG": "jpg", ".zip": "zip", "": "none"}
    for index, mtime in enumerate(samples.generate_datetimes(2000, rng)):
        suffix = rng.choice(list(extensions))
        name = f"{rng.choice(samples.WORDS)} ({index}){suffix}"
        samples.write_file(agent.root / "downloads" / name, name.encode(), mtime)
        expected[f"{extensions[suffix]}/{mtime:%Y-%m}/{name}"] = name.encode()

    if agent.gateway:
        arguments = {"pattern": "*", "rename": "{ext}/{year}-{month}/{name}"}
        agent.call_tool("fs_move", source="downloads", destination="downloads", **arguments)
    else:
        created = set()
        for mtime, name in fetch_peer_mtimes(agent, "downloads"):
            directory = f"downloads/{extensions[PurePath(name).suffix]}/{mtime:%Y-%m}"
            if directory not in created:
                agent.call_tool("create_directory", path=directory)
                created.add(directory)
            destination = f"{directory}/{name}"
            agent.call_tool("move_file", source=f"downloads/{name}", destination=destination)
    assert read_tree(agent.root / "downloads") == expected


def rename_photos(agent, rng):
    photos = enumerate(write_photos(agent.root / "trip", rng), 1)
    expected = {f"{mtime:%F}_{index:03}.jpg": name.encode() for index, (mtime, name) in photos}
    if agent.gateway:
        arguments = {"pattern": "*.jpg", "rename": "{year}-{month}-{day}_{n}.{ext}"}
        agent.call_tool("fs_move", source="trip", destination="trip", **arguments)
    else:
        for index, (mtime, name) in enumerate(fetch_peer_mtimes(agent, "trip"), 1):
            destination = f"trip/{mtime:%Y-%m-%d}_{index:03}.jpg"
            agent.call_tool("move_file", source=f"trip/{name}", destination=destination)
    assert read_tree(agent.root / "trip") == expected


def find_newest_photo(agent, rng):
    _, expected = write_photos(agent.root / "camera", rng)[-1]
    if agent.gateway:
        [name] = parse_file_names(agent.call_tool("fs_list", path="camera", sort="newest", limit=1))
    else:
        _, name = fetch_peer_mtimes(agent, "camera")[-1]
    assert name == expected, name


def find_largest_files(agent, rng):
    sizes_kib = {}
    for index, size_kib in enumerate(rng.sample(range(1, 1000), 500)):
        path = agent.root / f"media/album{index % 10}/clip{index}.mp4"
        write_sparse_file(path, size_kib * 1024, datetime.now())
        sizes_kib[path.name] = size_kib

    if agent.gateway:
        names = parse_file_names(agent.call_tool("fs_find", path="media", sort="largest", limit=10))
    else:
        sizes = {}
        albums = agent.call_tool("list_directory", path="media").text
        for album in re.findall(r"\[DIR\] (.*)", albums):
            listing = agent.call_tool("list_directory_with_sizes", path=f"media/{album}").text
            for name, amount, unit in re.findall(r"\[FILE\] (\S+) +([\d.]+) (\w+)", listing):
                sizes[name] = float(amount) * SIZE_UNITS[unit]
        names = sorted(sizes, key=sizes.get, reverse=True)[:10]
    assert names == sorted(sizes_kib, key=sizes_kib.get, reverse=True)[:10], names


def send_sms_to_contact(agent, rng):
    contacts = samples.generate_contacts(3000, rng)
    contact = rng.choice(contacts)
    contact["name"] = "Marta Okafor"
    agent.gateway.add_stub("termux-contact-list", contacts)

    message = "I will be ten minutes late."
    result = agent.call_tool("termux_api", command="termux-contact-list", match="okafor")
    [phone_number] = re.findall(r'"number": ?"(.*?)"', result.text)
    agent.call_tool("termux_sms_send", to=phone_number, text=message)
    assert agent.gateway.pop_stub_calls("termux-sms-send") == [f"-n {contact['number']}"]
    assert (agent.gateway.home / "sent.txt").read_text() == message


def read_document(extension, agent, rng):
    lines = samples.generate_sentences(120, rng)
    DOCUMENT_WRITERS[extension](agent.root / f"lease.{extension}", lines)
    result = agent.call_tool("fs_read", path=f"lease.{extension}")
    text = re.sub(r"# Slide \d+", "", result.payload)
    assert text.split() == " ".join(lines).split(), result.text[:300]


def view_screenshot(agent, rng):
    samples.write_file(agent.root / "screen.png", samples.build_screenshot("png"))
    tool = "fs_read" if agent.gateway else "read_media_file"
    result = agent.call_tool_raw(tool, path="screen.png")
    image = base64.b64decode(result["content"][-1]["data"])
    width, height = samples.get_image_size(image)
    assert abs(width / height - samples.SCREEN_WIDTH / samples.SCREEN_HEIGHT) < 0.01
    assert samples.get_corner_colors(image) == [samples.RED, samples.BLUE]


def collect_pdfs(agent, rng):
    files = write_tree(agent.root / "inbox", 300, rng)
    arguments = {"pattern": "**/*.pdf", "rename": "{name}"}
    agent.call_tool("fs_move", source="inbox", destination="pdfs", **arguments)
    pdfs = {PurePath(name).name: files.pop(name) for name in list(files) if name.endswith(".pdf")}
    assert read_tree(agent.root / "pdfs") == pdfs
    assert read_tree(agent.root / "inbox") == files


def delete_old_videos(agent, rng):
    last_year = datetime(datetime.now().year - 1, 1, 1)
    old_time = last_year.replace(year=last_year.year - 1)
    write_sparse_file(agent.root / "media/a/old.mp4", 101_000_000, old_time)
    write_sparse_file(agent.root / "media/b/c/old.MOV", 101_000_000, old_time)
    write_sparse_file(agent.root / "media/a/small.mp4", 99_000_000, old_time)
    write_sparse_file(agent.root / "media/a/recent.mp4", 101_000_000, last_year)
    write_sparse_file(agent.root / "media/a/backup.zip", 101_000_000, old_time)

    arguments = {"pattern": "**/*.{mp4,mov}", "min_size": 100_000_000, "before": f"{last_year:%F}"}
    preview = agent.call_tool("fs_delete", path="media", dry_run=True, **arguments)
    assert sorted(parse_file_names(preview)) == ["old.MOV", "old.mp4"], preview.text
    assert snapshot_tree(agent.root) == agent.initial_tree
    agent.call_tool("fs_delete", path="media", **arguments)
    remaining_names = {path.name for path in agent.root.glob("media/**/*.*")}
    assert remaining_names == {"small.mp4", "recent.mp4", "backup.zip"}


def write_duplicates(directory, rng):
    """Write 200 photos of one size, and newer copies of 20. Return the copies' names."""
    originals = rng.sample(write_photos(directory / "camera", rng), 20)
    for _, name in originals:
        samples.write_file(directory / f"chat/copy-{name}", name.encode(), datetime(2027, 1, 1))
    return sorted(f"copy-{name}" for _, name in originals)


def find_duplicates(agent, rng):
    expected = write_duplicates(agent.root / "photos", rng)
    result = agent.call_tool("fs_find", path="photos", name="*.jpg", duplicates=True)
    assert sorted(parse_file_names(result)) == expected, result.text


def delete_duplicates(agent, rng):
    write_duplicates(agent.root / "photos", rng)
    files = read_tree(agent.root / "photos")
    agent.call_tool("fs_delete", path="photos", pattern="**/*.jpg", duplicates=True)
    expected = {name: content for name, content in files.items() if name.startswith("camera/")}
    assert read_tree(agent.root / "photos") == expected


def update_backup(agent, rng):
    write_tree(agent.root / "notes", 300, rng)
    shutil.copytree(agent.root / "notes", agent.root / "backup")
    inodes = {path: path.stat().st_ino for path in agent.root.glob("backup/**/*.*")}
    write_tree(agent.root / "notes/new", 20, rng)
    expected = read_tree(agent.root / "notes")
    agent.call_tool("fs_copy", source="notes", destination="backup", pattern="**/*")
    assert read_tree(agent.root / "backup") == read_tree(agent.root / "notes") == expected
    assert inodes == {path: path.stat().st_ino for path in inodes}, "a file was copied again"


def add_capture_time(jpeg, capture_time):
    """Insert an Exif segment with two directories: the first points to DateTimeOriginal's."""
    tiff = b"MM\0*" + struct.pack(">I", 8)
    tiff += struct.pack(">HHHII4x", 1, 0x8769, 4, 1, 26)  # entry count, tag, type, length, offset
    tiff += struct.pack(">HHHII4x", 1, 0x9003, 2, 20, 44)
    exif = b"Exif\0\0" + tiff + f"{capture_time:%Y:%m:%d %H:%M:%S}\0".encode()
    return jpeg[:2] + b"\xff\xe1" + struct.pack(">H", len(exif) + 2) + exif + jpeg[2:]


def sort_photos(agent, rng):
    jpeg = samples.build_image("jpeg", 16, 16)
    expected = {}
    for index in range(200):
        capture_time = datetime(rng.randint(2019, 2022), rng.randint(1, 12), 15)
        photo = add_capture_time(jpeg, capture_time)
        samples.write_file(agent.root / f"camera/{index}.jpg", photo)
        expected[f"{capture_time:%Y/%m}/{index}.jpg"] = photo
    arguments = {"pattern": "*.jpg", "rename": "{year}/{month}/{name}"}
    agent.call_tool("fs_move", source="camera", destination="camera", **arguments)
    assert read_tree(agent.root / "camera") == expected


def search_documents(agent, rng):
    writers = DOCUMENT_WRITERS | {"txt": lambda path, lines: path.write_text("\n".join(lines))}
    for extension, write_document in writers.items():
        lines = samples.generate_sentences(120, rng)
        write_document(agent.root / f"other.{extension}", lines)
        write_document(agent.root / f"match.{extension}", [*lines, "The boiler warranty ends."])
    result = agent.call_tool("fs_find", text="boiler warranty")
    names = [line.partition(":")[0] for line in result.payload.splitlines()]
    assert sorted(names) == sorted(f"match.{extension}" for extension in writers), result.text


def total_column(agent, rng):
    lines = samples.generate_sentences(120, rng)
    DOCUMENT_WRITERS["xlsx"](agent.root / "costs.xlsx", lines)
    _, *rows = agent.call_tool("fs_read", path="costs.xlsx").payload.splitlines()
    assert sum(int(row.split("\t")[2]) for row in rows) == sum(map(len, lines))


SHARED_CHORES = {
    "Sort 2,000 downloads by type and month": sort_downloads,
    "Rename 200 photos by their date": rename_photos,
    "Find the newest of 200 photos": find_newest_photo,
    "Find the ten largest of 500 files": find_largest_files,
    "View a 1.5 MB screenshot": view_screenshot,
}
GATEWAY_ONLY_CHORES = {
    "Text one contact among 3,000": send_sms_to_contact,
    "Read a PDF of three pages": partial(read_document, "pdf"),
    "Read a Word file": partial(read_document, "docx"),
    "Read 12 slides": partial(read_document, "pptx"),
    "Total a spreadsheet column of 120 rows": total_column,
    "Find a phrase in documents of 5 formats": search_documents,
    "Collect the PDFs among 300 nested files": collect_pdfs,
    "Preview and delete old, large videos": delete_old_videos,
    "Find 20 duplicates among 220 photos": find_duplicates,
    "Delete those duplicates": delete_duplicates,
    "Back up 320 files, of which 20 are new": update_backup,
    "Sort 200 photos by the date taken": sort_photos,
}


def benchmark_chores():
    """Calls and bytes per task, against server-filesystem."""
    with Gateway("contacts", "sms-send", installed=True, start=False) as gateway:
        gateway.add_stub("termux-contact-list")
        gateway.add_stub("termux-sms-send", script='cat >"$HOME/sent.txt"')
        gateway.start_daemon()
        peer_root = gateway.home / "peer"
        peer_root.mkdir()
        peer_entry = build_stdio_entry(build_npm_command("mcp-server-filesystem", peer_root))
        with (
            Agent(gateway.get_server_entry(), gateway.root, gateway) as gateway_agent,
            Agent(peer_entry, peer_root) as peer_agent,
        ):
            print(f"{'calls, bytes':40} {'sully':>16} {'':6} {'server-filesystem':>19}")
            for title, chore in (SHARED_CHORES | GATEWAY_ONLY_CHORES).items():
                peer_cost = peer_agent.run_chore(chore) if title in SHARED_CHORES else "-"
                print(f"{title:40} {gateway_agent.run_chore(chore):23} {peer_cost:>19}")
