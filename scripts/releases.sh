# shellcheck shell=bash
# Builds earlier releases from this repository's history, to record fixtures and to measure beside.

# The commit of each format version.
release_commits=([1]=ddd720c [2]=9bfe25c)

# Takes a format version, and sets ACKGATE_RELEASE_1 or ACKGATE_RELEASE_2 to its binary, unless that is set.
build_release() {
  local target source variable=ACKGATE_RELEASE_$1
  [[ -n ${!variable:-} ]] && return
  target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
  source=$target/release-$1
  export "$variable=$target/release/ackgate-release-$1"
  [[ -x ${!variable} ]] && return
  rm -rf "$source" && mkdir -p "$source"
  git archive "${release_commits[$1]}" | tar -x -C "$source"
  # Under another name, or it would take the place of today's binary.
  printf '\n[[bin]]\nname = "ackgate-release-%s"\npath = "src/main.rs"\n[workspace]\n' "$1" >>"$source/Cargo.toml"
  cargo build --release --locked --manifest-path "$source/Cargo.toml" --target-dir "$target" --bin "ackgate-release-$1"
}
