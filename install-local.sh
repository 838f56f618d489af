#!/bin/sh
# Installs the sully_mcp.py beside this script as the command `sully-mcp`.
#
#   sh install-local.sh [--boot]                   from a clone or an unpacked release
#   sh install-local.sh --key FILE --source URL    also pins the key that must sign updates
#   sh install-local.sh --update [DIR|URL]         what `sully-mcp update` runs
#
# An update verifies a release and then runs that release's install-local.sh, so every later version
# of this script must accept `--source URL` and `--boot`.
#
# Layout of the data directory:
#
#   versions/X.Y.Z/    the installed version and the previous one
#   current            symlink to the version that the command runs
#   release-key.pem    the pinned public key
#   release-source     URL or directory of updates
#   install.PID/       temporary directory, removed on exit or, after SIGKILL, by the next run
#
# Every externally visible step is one atomic rename, so SIGKILL always leaves a working version.
set -eu

name=sully-termux-mcp
script_dir=$(CDPATH='' cd "$(dirname "$0")" && pwd)
config=${XDG_CONFIG_HOME:-$HOME/.config}/sully-mcp/config.json
data_dir=${XDG_DATA_HOME:-$HOME/.local/share}/sully-mcp
pinned_key=$data_dir/release-key.pem
temp_dir=$data_dir/install.$$
boot_script=$HOME/.termux/boot/$name
bin_dir=${PREFIX:-$HOME/.local}/bin
wrapper=$bin_dir/sully-mcp

# Runs the program from the directory in argv[1]. An import, unlike a script, uses cached bytecode.
launcher='import sys; sys.path.append(sys.argv.pop(1)); import sully_mcp; sys.exit(sully_mcp.main())'

# ==== Utilities ===================================================================================

exit_with_error() {
  printf 'Error: %s\n' "$*" >&2
  exit 1
}

# Prints $1 quoted as one shell word.
quote_for_shell() {
  escaped=$(printf %s "$1" | sed "s/'/'\\\\''/g") # each ' becomes '\''
  printf "'%s'" "$escaped"
}

# Atomically writes stdin to the file $2, with mode $1.
write_file() {
  cat >"$temp_dir/staging"
  chmod "$1" "$temp_dir/staging"
  mkdir -p "$(dirname "$2")"
  mv -fT "$temp_dir/staging" "$2"
}

# Succeeds if the file $2 exists and equals the file $1. A fresh Termux may have no cmp.
has_same_content() {
  [ -f "$2" ] && [ "$(sha256sum <"$1")" = "$(sha256sum <"$2")" ]
}

# Prints the field $1 of the JSON object on stdin, or an empty line if it is absent.
read_json_field() {
  "$python" -IS -c 'import json, sys; print(json.load(sys.stdin).get(sys.argv[1], ""))' "$1"
}

# Prints the path of a supported Python interpreter.
find_python() {
  check='import sys; assert sys.version_info >= (3, 14); print(sys.executable)'
  python3 -IS -c "$check" 2>/dev/null ||
    python -IS -c "$check" 2>/dev/null ||
    exit_with_error "Python 3.14 or newer is required." \
      "Run: pkg install --no-install-recommends python"
}

# ==== Versions ====================================================================================

# Succeeds if version $1 >= version $2. `sort -V` would sort 1.0.0rc1 after 1.0.0.
# Order: 1.0.0.dev1, 1.0.0a1, 1.0.0b2, 1.0.0rc1 (or 1.0.0-rc.1), 1.0.0, 1.0.0.post1, 1.9.0, 1.10.0
is_version_at_least() {
  "$python" -IS -c '
import re
import sys

DEV, PRE_RELEASE, FINAL, POST = range(4)
STAGES = {"dev": DEV, "post": POST}  # any other word is a pre-release, in alphabetical order

def parse_version(version):
    release = re.match("[0-9.]*", version)[0]
    numbers = [int(number) for number in re.findall("[0-9]+", release)]
    while numbers and numbers[-1] == 0:  # 1.0 is 1.0.0
        numbers.pop()

    suffixes = []
    for word, number in re.findall("([a-z]+)[._-]?([0-9]*)", version.lower()):
        suffixes.append((STAGES.get(word, PRE_RELEASE), word, int(number or 0)))
    suffixes.append((FINAL, "", 0))
    return numbers, suffixes

if parse_version(sys.argv[1]) < parse_version(sys.argv[2]):
    sys.exit(1)
' "$1" "$2"
}

# Prevents a downgrade attack: an old release with known defects still has a valid signature.
reject_downgrade() {
  if [ -n "$previous_version" ] && ! is_version_at_least "$version" "$previous_version"; then
    exit_with_error "Version $version is older than the installed $previous_version." \
      "Nothing changed."
  fi
}

# Points the `current` symlink at versions/$1.
activate_version() {
  ln -s "versions/$1" "$temp_dir/current"
  mv -fT "$temp_dir/current" "$data_dir/current"
}

prune_versions() {
  for directory in "$data_dir"/versions/*; do
    case ${directory##*/} in
      "$version" | "$previous_version") ;;
      *) rm -rf "$directory" ;;
    esac
  done
}

# ==== Smoke test ==================================================================================
# Nothing is installed until the new program has started with a copy of the owner's config, served
# a call and exited with 0. A separate HOME and port isolate it from a running gateway.

test_home=$temp_dir/trial
test_pid='' # set while the test gateway runs

# Replaces the calling shell, which must be a subshell, with the new program. Its PATH has no
# executables, so it cannot change Termux's wake lock or Android's job scheduler.
exec_isolated() {
  exec timeout --kill-after=5 60 \
    env HOME="$test_home" XDG_CONFIG_HOME='' XDG_DATA_HOME='' PATH="$test_home/no-programs" \
    "$python" -IS -c "$launcher" "$temp_dir/program" "$@"
}

# Sets $version from the new program's --version output.
read_new_version() {
  write_file 600 "$temp_dir/program/sully_mcp.py" <"$script_dir/sully_mcp.py"
  name_and_version=$(exec_isolated --version) ||
    exit_with_error "sully_mcp.py --version failed. Nothing changed."
  version=${name_and_version##* }
}

# Terminates the test gateway. Succeeds if it exits with 0.
stop_test_gateway() {
  kill "$test_pid" 2>/dev/null || true # it may have exited already
  test_exit_code=0
  wait "$test_pid" || test_exit_code=$?
  test_pid=''
  [ "$test_exit_code" = 0 ]
}

run_smoke_test() {
  echo "Testing $version"
  mkdir "$test_home"
  error_message="Version $version does not start."
  if [ -e "$config" ]; then
    write_file 600 "$test_home/.config/sully-mcp/config.json" <"$config"
    error_message="Version $version does not start with a copy of your settings, from $config."
  fi

  exec_isolated start --foreground --port 0 >/dev/null &
  test_pid=$!
  responded=false
  while ! $responded && kill -0 "$test_pid" 2>/dev/null; do
    sleep 0.1
    if (exec_isolated call echo_safe '{"text":"ok"}') >/dev/null 2>&1; then
      responded=true
    fi
  done
  if ! stop_test_gateway || ! $responded; then
    exit_with_error "$error_message Nothing changed."
  fi
  rm -rf "$test_home" # the config copy contains tokens
}

# ==== The running gateway =========================================================================

# Only exit code 3 means "not running". An unresponsive gateway needs a restart too.
is_gateway_running() {
  exit_code=0
  "$wrapper" status --json >"$temp_dir/status.json" 2>/dev/null || exit_code=$?
  [ "$exit_code" != 3 ]
}

# Prints the field $1 of the status that is_gateway_running saved, or nothing if there is no status.
read_status_field() {
  read_json_field "$1" <"$temp_dir/status.json" 2>/dev/null || true
}

restart_gateway() {
  running_jobs=$(read_status_field runningJobs)
  case $running_jobs in
    0) echo "Restarting the gateway" ;;
    1) echo "Restarting the gateway, which ends 1 running job" ;;
    '') echo "Restarting the gateway, which ends any running jobs" ;;
    *) echo "Restarting the gateway, which ends $running_jobs running jobs" ;;
  esac
  "$wrapper" restart
}

# Handles failures that the smoke test cannot detect, such as with the real port or data directory.
roll_back() {
  if [ -z "$previous_version" ]; then
    exit_with_error "Version $version did not start, and there is no previous version to restore."
  fi
  activate_version "$previous_version"
  "$wrapper" start || true # it prints its own error
  exit_with_error "Version $version did not start with your settings. The previous version is kept."
}

# ==== Installing ==================================================================================

reject_key_change() {
  if [ -f "$pinned_key" ] && ! has_same_content "$key" "$pinned_key"; then
    exit_with_error "This release has another key than the pinned one." \
      "To trust it, remove $pinned_key."
  fi
}

write_version_directory() {
  directory=$data_dir/versions/$version
  for file in install-local.sh termux-boot sully_mcp.py; do
    write_file 600 "$directory/$file" <"$script_dir/$file"
  done
  "$python" -IS -m compileall -q -f "$directory/sully_mcp.py"
}

write_wrapper() {
  shell=$(command -v sh)
  case $shell in
    *' '*) shell=/bin/sh ;; # a shebang cannot contain a space
  esac
  write_file 755 "$wrapper" <<WRAPPER
#!$shell
# Imports the program, so that it starts from cached bytecode. -I isolates sys.path.
exec $(quote_for_shell "$python") -IS -c '$launcher' $(quote_for_shell "$data_dir/current") "\$@"
WRAPPER
}

save_source() {
  printf '%s\n' "$source" | write_file 600 "$data_dir/release-source"
}

install_program() {
  read_new_version
  if [ -n "$key" ]; then # a release, not a clone
    reject_key_change
    reject_downgrade
  fi
  run_smoke_test

  program_changed=true
  if has_same_content "$script_dir/sully_mcp.py" "$data_dir/current/sully_mcp.py"; then
    program_changed=false
  fi

  # A clone can have new code with an unchanged version number. Back up the old code for rollback.
  if $program_changed && [ "$previous_version" = "$version" ]; then
    previous_version=$version~
    rm -rf "$data_dir/versions/${previous_version:?}"
    cp -a "$data_dir/versions/$version" "$data_dir/versions/$previous_version"
  fi

  write_version_directory
  if [ -n "$key" ]; then
    write_file 600 "$pinned_key" <"$key"
  fi
  activate_version "$version"
  write_wrapper
  if $with_boot_script; then
    write_file 700 "$boot_script" <"$script_dir/termux-boot"
  fi

  if $program_changed && is_gateway_running; then
    restart_gateway || roll_back
  fi
  if [ -n "$source" ]; then
    save_source
  fi
  if [ "$previous_version" != "$version" ]; then
    prune_versions
  fi

  echo "Installed $version as $wrapper. If it is not running yet: sully-mcp start"
  case :$PATH: in
    *:"$bin_dir":*) ;;
    *) echo "Add $bin_dir to your PATH first." ;;
  esac
}

# ==== Updating ====================================================================================

# Normalizes $source to a URL or an absolute path. The default is the saved source.
resolve_source() {
  if [ -z "$source" ] && [ -f "$data_dir/release-source" ]; then
    source=$(cat "$data_dir/release-source")
  fi
  case $source in
    '') exit_with_error "No update source is saved. Run: sully-mcp update --from DIR|URL" ;;
    *://*) source=${source%/} ;;
    /*) ;;
    *) source=$PWD/$source ;;
  esac
}

# Copies or downloads the file $1 from $source to $temp_dir.
fetch_file() {
  echo "Fetching $1"
  case $source in
    /*) cp "$source/$1" "$temp_dir/$1" ;;
    *)
      curl -fL --progress-bar --max-filesize 16M --max-time 600 \
        -o "$temp_dir/$1" --url "$source/$1"
      ;;
  esac || exit_with_error "$1 could not be fetched from $source. Nothing changed."
}

# Sets $version and $signed_sha256 from the manifest, after verifying it with the pinned key.
read_signed_manifest() {
  manifest=$temp_dir/manifest.json
  fetch_file manifest.json
  fetch_file manifest.json.sig
  openssl pkeyutl -verify -pubin -inkey "$pinned_key" -rawin \
    -in "$manifest" -sigfile "$manifest.sig" >/dev/null 2>&1 ||
    exit_with_error "The manifest is not signed by the pinned key. Nothing changed."

  signed_name=$(read_json_field name <"$manifest")
  [ "$signed_name" = "$name" ] ||
    exit_with_error "The manifest names \"$signed_name\", not $name. Nothing changed."
  version=$(read_json_field version <"$manifest")
  signed_sha256=$(read_json_field sha256 <"$manifest")
}

unpack_verified_archive() {
  archive=$name-$version.tar.gz
  fetch_file "$archive"
  sha256=$(sha256sum <"$temp_dir/$archive" | cut -d' ' -f1)
  [ "$sha256" = "$signed_sha256" ] ||
    exit_with_error "The SHA-256 of $archive does not match the signed manifest. Nothing changed."
  echo "Verified $version"
  tar -xzf "$temp_dir/$archive" -C "$temp_dir"
}

update_program() {
  [ -f "$pinned_key" ] ||
    exit_with_error "No release key is pinned. Paste a release's install command," \
      "or run install-local.sh from a newer clone."
  command -v openssl >/dev/null ||
    exit_with_error "Verifying a release requires openssl. Run: pkg install openssl-tool"
  resolve_source
  read_signed_manifest

  if [ "$version" = "$previous_version" ]; then
    save_source
    echo "Version $version is already installed."
    if is_gateway_running && [ "$(read_status_field version)" != "$version" ]; then
      restart_gateway # the last update was interrupted before its restart
    fi
    return
  fi
  reject_downgrade
  unpack_verified_archive

  # The boot script is replaced only if the owner has not modified it.
  new_installer=$temp_dir/$name-$version/install-local.sh
  if has_same_content "$script_dir/termux-boot" "$boot_script"; then
    sh "$new_installer" --source "$source" --boot
  else
    sh "$new_installer" --source "$source"
  fi
}

# ==== Main ========================================================================================

clean_up() {
  trap '' HUP INT QUIT PIPE TERM # a second Ctrl-C must not prevent the removal of the config copy
  if [ -n "$test_pid" ]; then
    stop_test_gateway || true
  fi
  rm -rf "$temp_dir"
}

create_temp_directory() {
  mkdir -p "$data_dir"
  chmod 700 "$data_dir"

  for stale_dir in "$data_dir"/install.*; do
    owner_pid=${stale_dir##*.}
    if [ "$owner_pid" = $$ ] || ! kill -0 "$owner_pid" 2>/dev/null; then
      rm -rf "$stale_dir"
    fi
  done

  trap clean_up EXIT
  trap 'exit 1' HUP INT QUIT PIPE TERM # a shell killed by a signal skips its EXIT trap
  mkdir -m 700 "$temp_dir"
}

updating=false
with_boot_script=false
key=''
source=''
while [ $# -gt 0 ]; do
  option=$1
  shift
  case $option in
    --boot)
      with_boot_script=true
      ;;
    --key)
      [ $# -gt 0 ] || exit_with_error "--key requires a value."
      key=$1
      shift
      ;;
    --source)
      [ $# -gt 0 ] || exit_with_error "--source requires a value."
      source=$1
      shift
      ;;
    --update)
      updating=true
      if [ $# -gt 0 ]; then
        source=$1
        shift
      fi
      ;;
    *)
      echo "Usage: sh install-local.sh [--boot]" >&2
      exit 2
      ;;
  esac
done

python=$(find_python)
current_target=$(readlink "$data_dir/current" || true)
previous_version=${current_target#versions/} # empty on the first installation
create_temp_directory

if $updating; then
  update_program
else
  install_program
fi
