# shellcheck shell=bash
# Builds the first release from this repository's history, for the tests that run it beside today's.

first_release_commit=ddd720c

# Sets ACKGATE_FIRST_RELEASE. The build shares its compiled dependencies with today's.
build_first_release() {
  local target source
  target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
  source=$target/first-release
  export ACKGATE_FIRST_RELEASE=$target/debug/ackgate-first-release
  [[ -x $ACKGATE_FIRST_RELEASE ]] && return
  rm -rf "$source" && mkdir -p "$source"
  git archive $first_release_commit | tar -x -C "$source" || return
  # Under another name, or it would take the place of today's binary.
  printf '\n[[bin]]\nname = "ackgate-first-release"\npath = "src/main.rs"\n[workspace]\n' >>"$source/Cargo.toml"
  cargo build --locked --manifest-path "$source/Cargo.toml" --target-dir "$target" --bin ackgate-first-release
}
