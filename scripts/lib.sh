# shellcheck shell=bash disable=SC2034
# What the scripts in this directory share. Sourced, never run.
set -euo pipefail

scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
checkout=$(dirname "$scripts")
# Root's, and readable by all: the checkout may lie where the test user cannot go.
cache=/var/cache/sandboxd-test
# What scripts/setup fetches comes first. Debian leaves the last two off an ordinary user's PATH.
tools=$cache/run/$EUID/tools
PATH=$cache/go/bin:$tools/bin:$PATH:/usr/sbin:/sbin

if ((EUID == 0)); then test_user=sandboxd-test; else test_user=$(id -un); fi

say() { echo "${0##*/}: $*" >&2; }

die() {
	say "$@"
	exit 1
}

# usage prints the comment at the top of the calling script.
usage() {
	sed -n '2,/^[^#]/s/^# \?//p' "$0" >&2
	exit 2
}

as_root() {
	if ((EUID == 0)); then
		"$@"
	elif command -v sudo >/dev/null; then
		sudo "$@"
	else
		die "\"$*\" needs root, and there is no sudo: install it, or run this as root"
	fi
}

# rerun_as_root replaces the script with itself under sudo, which would drop the PATH and the proxy.
rerun_as_root() {
	((EUID != 0)) || return 0
	local name keep=()
	for name in PATH DEBIAN_MIRROR http_proxy https_proxy no_proxy HTTP_PROXY HTTPS_PROXY NO_PROXY SSL_CERT_FILE; do
		[[ ! -v $name ]] || keep+=("$name=${!name}")
	done
	as_root env "${keep[@]}" "$0" "$@"
	exit
}

# scratch_dir makes a directory of the caller's that every user can enter.
scratch_dir() {
	local dir
	dir=$(mktemp -d "$cache/run/$EUID/XXXXXX") || die "run scripts/setup first"
	chmod 755 "$dir"
	echo "$dir"
}

# remove_tree also removes what subordinate ids own.
remove_tree() {
	rm -rf --one-file-system "$1" 2>/dev/null || as_root rm -rf --one-file-system "$1"
}

# bootstrap SUITE DIR [OPTION...] installs a minimal Debian, with nothing in it that describes this host.
bootstrap() {
	local suite=$1 dir=$2
	shift 2
	mmdebstrap --mode=root --dpkgopt=force-unsafe-io "$@" "$suite" "$dir" \
		"deb ${DEBIAN_MIRROR:-$public_mirror} $suite main"
	find "$dir/dev" -mindepth 1 -delete
	rm -f "$dir/etc/hostname" "$dir/etc/resolv.conf"
}
public_mirror=http://deb.debian.org/debian

# wait_for WHAT COMMAND... gives the command three minutes to succeed, which is enough under emulation.
wait_for() {
	local deadline=$((SECONDS + 180))
	until "${@:2}"; do
		((SECONDS < deadline)) || die "gave up waiting for $1"
		sleep 0.1
	done
}

# go_arch prints the machine's architecture as Go and OCI spell it.
go_arch() { dpkg --print-architecture | sed -E 's/^ppc64el$/ppc64le/; s/^i386$/386/; s/^arm(hf|el)$/arm/'; }

have_conda() { command -v micromamba >/dev/null; }

is_cgroup_v2() { [[ -f /sys/fs/cgroup/cgroup.controllers ]]; }

tags=netgo,osusergo,runc_nocriu

# stage DIR copies the sources and the programs for one test run, so that the test user can reach them.
stage() {
	mkdir -p "$1"/{bin,src} "$checkout/bin"
	# Status 1 says that a file was edited meanwhile.
	tar -C "$checkout" --create --exclude=./{.git,.vagrant,bin,dist} --warning=no-file-{changed,removed} . | tar -C "$1/src" --extract ||
		((PIPESTATUS[0] == 1 && PIPESTATUS[1] == 0))
	flock "$checkout/bin" find "$checkout/bin" -maxdepth 1 -name 'sandbox*' -exec cp -t "$1/bin" {} +
	chmod -R a+rX "$1"
}

# start_registry DIR serves the stand-ins on a free port, with its log in DIR. It sets $registry to the process's id.
start_registry() {
	"$scripts/standin" serve 127.0.0.1:0 &>"$1/registry.log" &
	registry=$!
	wait_for "the registry to listen" grep -qs 'listening on' "$1/registry.log"
	SANDBOXTEST_REGISTRY=$(grep -om1 'listening on [0-9.:]*' "$1/registry.log" | cut -d' ' -f3)
	export SANDBOXTEST_REGISTRY
	have_conda || export SANDBOXTEST_OLD_NODE=1
}

# tally passes on the output of `go test -v`, less the lines about passing tests, and fails if a test was skipped or none ran.
tally() {
	awk '
		/^ *--- PASS/ { passed++; next }
		/^ *--- FAIL/ { failed++ }
		/^ *--- SKIP/ { skipped++ }
		/^=== / { next }
		{ print; fflush() }
		END {
			printf "%d passed, %d failed, %d skipped\n", passed, failed, skipped
			exit failed || skipped || !passed
		}'
}

# expect WHAT PART TEXT fails unless the text holds the part.
expect() {
	[[ $3 == *"$2"* ]] || die "$1: wanted $2 in: $3"
	echo "ok: $1"
}
