# shellcheck shell=bash
# The set-up that ./pergola, ./check and scripts/lint share. It writes only to standard error, never reads standard
# input, and says nothing when there is nothing to do.

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
environments=$root/.env

say() { echo "pergola: $*" >&2; }

die() {
  say "$*"
  exit 1
}

# Runs a command while no other set-up of this checkout does.
exclusively() {
  [[ $(uname -sm) == "Linux x86_64" ]] || die "only Linux on x86-64 is supported, not $(uname -sm)"
  [[ $root != *[[:space:]]* ]] || die "the compilers cannot live in a path with spaces: move $root"
  mkdir -p "$root/build"
  {
    flock --nonblock 9 || { say "waiting for another build of this checkout" && flock 9; }
    "$@" </dev/null >&2
  } 9>"$root/build/lock"
}

# Runs a command with its output in the file $1, and shows that only if it fails.
logged() { "${@:2}" >"$1" 2>&1 || { tail -n 40 "$1" && false; }; }

fetch_micromamba() {
  local release=2.9.0-0 hash=366cd9cd8be14df1ab8ed50352a82111082a36686b2d389fdb79a92c3fafb3e3
  local url=https://github.com/mamba-org/micromamba-releases/releases/download/$release/micromamba-linux-64
  local advice="install micromamba on the PATH, then run this again"
  say "fetching micromamba $release"
  mkdir -p "$environments"
  curl --fail --location --silent --show-error --retry 2 --output "$1.part" "$url" || die "cannot download $url: $advice"
  sha256sum --check --status <<<"$hash  $1.part" || die "$url does not have the expected hash: $advice"
  chmod +x "$1.part"
  mv "$1.part" "$1"
}

run_micromamba() {
  local program
  if ! program=$(command -v micromamba); then
    program=$environments/micromamba
    [[ -x $program ]] || fetch_micromamba "$program"
    local -x MAMBA_ROOT_PREFIX=$environments/packages
  fi
  logged "$root/build/micromamba.log" "$program" "$@" --yes --override-channels --channel conda-forge --no-deps ||
    die "micromamba could not install the environment"
}

# An environment has its own path built in, so one that was moved is out of date too.
stamp_of() { echo "$root" && cat "$root/environment/$1"; }

# Whether .env/$1 has what environment/$2 lists. One that is a symbolic link is its owner's to look after.
is_current() { [[ -L $environments/$1 ]] || cmp --silent <(stamp_of "$2") "$environments/$1/.$2"; }

create_environment() {
  is_current "$1" "$1.lock.txt" && return
  say "installing the $1 environment into $environments/$1, which can take a few minutes"
  rm -rf "${environments:?}/$1"
  # What the old compilers made would look up to date.
  [[ $1 != build ]] || rm -rf "$root"/build/{cpu,cuda,asan,tsan} "$environments"/xgrammar-*
  run_micromamba create --prefix "$environments/$1" --file "$root/environment/$1.lock.txt"
  stamp_of "$1.lock.txt" >"$environments/$1/.$1.lock.txt"
}

add_cuda() {
  is_current build cuda.lock.txt && return
  say "adding the CUDA compiler"
  run_micromamba install --prefix "$environments/build" --file "$root/environment/cuda.lock.txt"
  stamp_of cuda.lock.txt >"$environments/build/.cuda.lock.txt"
}

prepare_tools() {
  create_environment tools
  is_current tools requirements.txt && return
  say "installing the Python packages of the tests"
  "$environments/tools/bin/python" -m pip install --quiet --no-deps --root-user-action ignore \
    --requirement "$root/environment/requirements.txt"
  stamp_of requirements.txt >"$environments/tools/.requirements.txt"
}

# Prints the architectures of the cards that Pergola can use, as CMake lists them.
find_cards() {
  local capability driver
  while IFS=', ' read -r capability driver; do
    [[ $capability =~ ^[0-9]+\.[0-9]$ ]] || continue
    if ((${capability%.*} < 8)); then
      say "not using a GPU of compute capability $capability: Ampere (8.0) or newer is needed"
    elif ((${driver%%.*} < 580)); then
      say "not using the GPU: its driver is $driver, and CUDA 13 needs 580 or newer"
    elif [[ $capability == 9.0 ]]; then
      echo 90a-real
    else
      echo "${capability/./}-real"
    fi
  done < <(nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader 2>/dev/null) |
    sort -u | paste -sd ';'
}

# Sets `preset` and, for CUDA, `architectures`.
choose_preset() {
  [[ ${PERGOLA_CUDA:-} =~ ^[01]?$ ]] || die "PERGOLA_CUDA must be 1 or 0, not \"$PERGOLA_CUDA\""
  preset=cpu
  [[ ${PERGOLA_CUDA:-} != 0 ]] || return 0
  architectures=${PERGOLA_CUDA_ARCHITECTURES:-$(find_cards)}
  if [[ -n $architectures || ${PERGOLA_CUDA:-} == 1 ]]; then
    preset=cuda
    architectures=${architectures:-90a-real}
  fi
}

configure() {
  local folder=$root/build/$preset options=(--preset "$preset")
  create_environment build
  if [[ $preset == cuda ]]; then
    add_cuda
    options+=("-DCMAKE_CUDA_ARCHITECTURES:STRING=$architectures")
    grep -qsxF "CMAKE_CUDA_ARCHITECTURES:STRING=$architectures" "$folder/CMakeCache.txt" || rm -f "$folder/build.ninja"
  fi
  [[ ! -f $folder/build.ninja ]] || return 0
  say "configuring the $preset build"
  mkdir -p "$folder"
  if ! logged "$folder/configure.log" in_build_environment cmake -S "$root" "${options[@]}"; then
    rm -f "$folder/build.ninja"
    die "configuring failed"
  fi
}

# The flags and search paths of the user's shell are meant for other compilers.
in_build_environment() {
  env -u CFLAGS -u CXXFLAGS -u CPPFLAGS -u LDFLAGS -u CPATH -u LIBRARY_PATH -u LD_LIBRARY_PATH \
    PATH="$environments/build/bin:$PATH" "$@"
}

# One to a core, as far as the memory goes.
job_count() {
  local cores by_memory
  cores=$(nproc)
  by_memory=$(awk '/^MemAvailable/ { print int($2 / 1500000) + 1 }' /proc/meminfo)
  echo "${CMAKE_BUILD_PARALLEL_LEVEL:-$((cores < by_memory ? cores : by_memory))}"
}

# Shows Ninja's output as one line of progress, and any errors.
show_progress() {
  local line started=
  while IFS= read -r line; do
    case $line in
      *"Re-checking globbed"* | "ninja: no work"* | "ninja: Entering"* | "-- "*) ;;
      "step "*)
        [[ -n $started ]] || say "building"
        started=1
        line=${line#step }
        [[ ! -t 1 ]] || printf '%s\e[K\r' "${line%% *}"
        ;;
      *) echo "$line" ;;
    esac
  done
  [[ -z $started || ! -t 1 ]] || printf '\e[K'
}

build() {
  configure
  NINJA_STATUS='step %f/%t ' in_build_environment ninja -C "$root/build/$preset" -j "$(job_count)" "$1" | show_progress
}
