# shellcheck shell=bash disable=SC2016,SC2034,SC2154
# What each stand-in image is made of. Sourced by scripts/standin.
#
# layer_NAME changes the tree at $root, which holds the layers before it.
# A layer is built again when its function, or that of a layer below, changes.

declare -A layers=(
	[shell]="busybox"
	[debian]="base slim"
	[python]="base slim certs python"
	[data]="base slim certs data"
	[node]="base slim certs node"
	[go]="base slim certs go"
	[ruby]="base slim certs ruby"
	[php]="base slim certs php"
	[gcc]="base slim certs gcc"
	[java]="base slim certs java"
	[cpython]="base slim certs cpython"
)

# The Env of the official images, less their version and checksum variables.
default_path=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
declare -A environment=(
	[python]="PATH=/usr/local/bin:$default_path LANG=C.UTF-8"
	[data]="PATH=/usr/local/bin:$default_path LANG=C.UTF-8"
	[go]="PATH=/go/bin:/usr/local/go/bin:$default_path GOTOOLCHAIN=local GOPATH=/go"
	[ruby]="PATH=/usr/local/bundle/bin:$default_path LANG=C.UTF-8 GEM_HOME=/usr/local/bundle
		BUNDLE_SILENCE_ROOT_WARNING=1 BUNDLE_APP_CONFIG=/usr/local/bundle"
	[php]="PATH=$default_path PHP_INI_DIR=/usr/local/etc/php"
	[java]="PATH=/opt/java/openjdk/bin:$default_path JAVA_HOME=/opt/java/openjdk
		LANG=en_US.UTF-8 LANGUAGE=en_US:en LC_ALL=en_US.UTF-8"
)

layer_busybox() {
	local debs=$root.debs applet
	bootstrap trixie "$debs" --variant=extract --include=busybox-static --setup-hook='mkdir -p "$1/dev"'
	mkdir -p "$root"/{bin,sbin,usr/{bin,sbin,local/bin},dev,etc,home,proc,sys,var}
	install -d -m 1777 "$root/tmp" "$root/var/tmp"
	install -d -m 700 "$root/root"
	cp "$debs/usr/bin/busybox" "$root/bin/"
	for applet in $("$root/bin/busybox" --list-full); do
		[[ $applet == *bin/busybox ]] || ln -s /bin/busybox "$root/$applet"
	done
	printf '%s\n' root:x:0:0:root:/root:/bin/sh nobody:x:65534:65534:nobody:/:/sbin/nologin >"$root/etc/passwd"
	printf '%s\n' root:x:0:root nobody:x:65534: >"$root/etc/group"
}

layer_base() {
	bootstrap trixie "$root" --variant=apt \
		--dpkgopt='path-exclude=/usr/share/'{man,locale,info,doc}'/*' --dpkgopt='path-include=/usr/share/man/man1'
	echo "deb $public_mirror trixie main" >"$root/etc/apt/sources.list"
	printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$root/usr/sbin/policy-rc.d"
	printf '%s\n' 'Dir::Cache::pkgcache "";' 'Dir::Cache::srcpkgcache "";' 'Acquire::Languages "none";' \
		'DPkg::Post-Invoke { "rm -f /var/cache/apt/archives/*.deb || true"; };' >"$root/etc/apt/apt.conf.d/docker-clean"
}

# All whiteouts: of files, of directories, and an opaque directory.
layer_slim() {
	rm -rf "$root"/usr/share/{lintian,bug,common-licenses} "$root"/var/cache/debconf/*-old "$root/usr/share/doc"
	mkdir -p "$root/usr/share/doc" "$root/usr/share/man/man1"
}

layer_certs() { apt_add ca-certificates netbase tzdata; }

layer_python() {
	if have_conda; then conda_add python=3.12 pip; else debian_python; fi
	drop_bytecode
}

layer_data() {
	if have_conda; then
		conda_add python=3.12 pip numpy pandas matplotlib-base
	else
		debian_python python3-numpy python3-pandas python3-matplotlib
	fi
	drop_bytecode
}

# Debian's Node is too old to run TypeScript; the tests of that ask for the version.
layer_node() {
	if have_conda; then conda_add nodejs=22; else apt_add nodejs npm; fi
	echo node:x:1000:1000::/home/node:/bin/sh >>"$root/etc/passwd"
	echo node:x:1000: >>"$root/etc/group"
	install -d -o 1000 -g 1000 "$root/home/node"
}

layer_go() {
	apt_add golang-1.24-go
	inside cp -aL /usr/lib/go-1.24 /usr/local/go
	inside dpkg --purge golang-1.24-go golang-1.24-src
	install -d -m 1777 "$root"/go{,/src,/bin}
}

layer_ruby() {
	apt_add ruby
	install -d -m 1777 "$root/usr/local/bundle"
	echo 'gem: --no-document' >"$root/etc/gemrc"
}

layer_php() {
	apt_add php-cli
	# The official image has no php.ini.
	rm "$root"/etc/php/*/cli/php.ini
	mkdir -p "$root/usr/local/etc/php/conf.d"
}

layer_gcc() { apt_add gcc g++ libc6-dev make; }

layer_java() {
	apt_add openjdk-21-jdk-headless
	mkdir -p "$root/opt/java"
	inside sh -c 'ln -s /usr/lib/jvm/java-21-openjdk-* /opt/java/openjdk && cp -r /usr/lib/locale/C.utf8 /usr/lib/locale/en_US.utf8'
}

# For `make test-cpython` alone.
layer_cpython() { apt_add python3 libpython3.13-testsuite; }

debian_python() {
	apt_add python3 python3-pip python3-venv "$@"
	rm "$root"/usr/lib/python3*/EXTERNALLY-MANAGED
	ln -s /usr/bin/python3 "$root/usr/local/bin/python"
}

drop_bytecode() { find "$root/usr" -name __pycache__ -prune -exec rm -r {} +; }

conda_add() {
	micromamba create --yes --quiet --root-prefix "$cache/conda" --prefix "$root.conda" --override-channels -c conda-forge \
		--always-copy --no-pyc --relocate-prefix /usr/local "$@"
	rm -rf "$root.conda"/{conda-meta,man,share/{man,doc,info}}
	cp -a "$root.conda/." "$root/usr/local/"
}

# apt_add lends the tree the host's resolver and mirror, and leaves neither behind.
apt_add() {
	local lent=/run/build
	mkdir "$root$lent"
	echo "deb ${DEBIAN_MIRROR:-$public_mirror} trixie main" >"$root$lent/sources.list"
	cp /etc/resolv.conf "$root/etc/resolv.conf"
	inside apt-get -o Dir::Etc::SourceList=$lent/sources.list --error-on=any update
	inside apt-get -o Dir::Etc::SourceList=$lent/sources.list install --yes --no-install-recommends "$@"
	rm -rf "${root:?}$lent" "$root/etc/resolv.conf" "$root"/var/lib/apt/lists/*
}

inside() {
	unshare --mount --pid --fork sh -c 'mount -t proc proc "$0/proc" && mount --rbind /dev "$0/dev" && exec chroot "$0" "$@"' \
		"$root" env -i PATH=$default_path DEBIAN_FRONTEND=noninteractive http_proxy="${http_proxy-}" "$@"
}
