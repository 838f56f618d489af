PYTHON ?= python3
NAME := sully-termux-mcp
FILES := LICENSE Makefile README.md install-local.sh sully_mcp.py termux-boot test_sully_mcp.py

# Each recipe is one script, for the sh on PATH: Termux has no /bin/sh.
SHELL := sh
.ONESHELL:
.SHELLFLAGS := -euc
.SILENT:
.PHONY: test ci bench soak release

test:
	$(PYTHON) -m unittest

ci:
	bash .ci/run

# `make bench PART="calls files"` runs the named parts. The default is all parts.
bench:
	bash .ci/install
	PYTHONPATH=.ci PYTHONUNBUFFERED=1 .ci/tools/latest/bin/python .ci/bench/run.py $(PART)

soak:
	SULLY_SOAK=1 $(PYTHON) -m unittest -v test_sully_mcp.EnduranceTest test_sully_mcp.PropertyTest

# The install command is `sh -ec 'THIS SCRIPT' sh 'URL'`, with each @PLACEHOLDER@ substituted. The
# script must not contain a single quote, or a tab, which triggers completion when pasted.
define INSTALL_SCRIPT
url=$1
release=@RELEASE@
sha256=@SHA256@
public_key=@PUBLIC_KEY@

if ! command -v openssl >/dev/null; then
  echo "First run: pkg install openssl-tool" >&2
  exit 1
fi

download_dir=$(mktemp -d)
clean_up() { rm -rf "$download_dir"; }
trap clean_up EXIT
cd "$download_dir"
for file in "$release.tar.gz" "$release.tar.gz.sha256" manifest.json manifest.json.sig; do
  curl -fsSLO "$url/$file"
done

# Verify the archive checksum.
echo "$sha256  $release.tar.gz" | sha256sum -c -

# Verify that public_key signed a manifest that contains this checksum.
printf "%s\n" "-----BEGIN PUBLIC KEY-----" "$public_key" "-----END PUBLIC KEY-----" >key.pem
openssl pkeyutl -verify -pubin -inkey key.pem -rawin -in manifest.json -sigfile manifest.json.sig
grep -q "$sha256" manifest.json

# Extract and run only after verification. The installer pins the key for updates.
tar -xzf "$release.tar.gz"
sh "$release/install-local.sh" --key key.pem --source "$url"
endef

# `value` returns the text without expanding `$`.
release: export INSTALL_TEMPLATE := $(value INSTALL_SCRIPT)

# MCP_RELEASE_ED25519_PRIVATE_KEY="$(cat KEY.pem)" make release VERSION=X.Y.Z [URL=https://...]
release:
	exit_with_error() {
	  echo "Error: $$*" >&2
	  exit 1
	}

	# Move the key to an unexported variable before any child process starts. It leaves this shell
	# only through a pipe to openssl, from printf, which is a builtin and so has no visible argv.
	unset private_key # if the caller exported this name, it would stay exported
	private_key=$${MCP_RELEASE_ED25519_PRIVATE_KEY:-}
	unset MCP_RELEASE_ED25519_PRIVATE_KEY
	unset MAKEFLAGS MAKELEVEL # they would pass our arguments to the make that the tests run
	print_private_key() { printf '%s\n' "$$private_key"; }

	[ -n "$$private_key" ] ||
	  exit_with_error "Set MCP_RELEASE_ED25519_PRIVATE_KEY to the key's PEM text."
	command -v openssl >/dev/null ||
	  exit_with_error "Signing requires openssl. In Termux: pkg install openssl-tool"
	public_key=$$(print_private_key | openssl pkey -pubout | sed -n 2p) # the PEM's one line of base64
	case $$public_key in
	  MCowBQYDK2VwAyEA*) ;; # the DER prefix of an Ed25519 public key
	  *) exit_with_error "MCP_RELEASE_ED25519_PRIVATE_KEY is not an Ed25519 private key." ;;
	esac

	version=$$($(PYTHON) sully_mcp.py --version | cut -d' ' -f2)
	[ "$${VERSION:-}" = "$$version" ] ||
	  exit_with_error "Pass VERSION=$$version to match sully_mcp.py."
	release=$(NAME)-$$version

	# Without a URL, the install command reads from the local dist/.
	dist_url=$$($(PYTHON) -c 'import pathlib; print(pathlib.Path("dist").absolute().as_uri())')
	url=$${URL:-$$dist_url}
	url=$${url%/}
	case $$url in
	  *"'"* | *" "*) exit_with_error "URL must not contain a quote or a space." ;;
	esac

	env -u VERSION -u URL $(PYTHON) -m unittest

	# Fixed owners, modes and mtimes make the archive reproducible.
	rm -rf dist
	mkdir dist
	tar -cf "dist/$$release.tar" --format=ustar --dereference --transform="s|^|$$release/|" \
	  --owner=0 --group=0 --numeric-owner --mode=a=r,u+w --mtime=@0 $(FILES)
	cd dist
	gzip -9 --no-name "$$release.tar"
	sha256sum "$$release.tar.gz" >"$$release.tar.gz.sha256"
	sha256=$$(cut -d' ' -f1 "$$release.tar.gz.sha256")

	# The signature covers the manifest, and through its hash the archive.
	printf '{"name":"%s","version":"%s","sha256":"%s"}\n' $(NAME) "$$version" "$$sha256" >manifest.json
	print_private_key |
	  openssl pkeyutl -sign -inkey /dev/stdin -rawin -in manifest.json -out manifest.json.sig

	script=$$(printf '%s\n' "$$INSTALL_TEMPLATE" | sed \
	  -e "s|@RELEASE@|$$release|" \
	  -e "s|@SHA256@|$$sha256|" \
	  -e "s|@PUBLIC_KEY@|$$public_key|")
	printf "sh -ec '\n%s\n' sh '%s'\n" "$$script" "$$url" >install-command.txt
	echo "Upload the files in dist/ to $$url. The install command is in dist/install-command.txt."
