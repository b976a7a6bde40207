package language

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"
)

func pip() *Installer {
	exact := matching(`^[^;]*==[^*,;]+(;.*)?$`)
	return &Installer{
		Name: "pip", FileName: "requirements.txt", Mirrors: []string{"pip"},
		Variables: []string{"PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST", "PIP_FIND_LINKS", "PIP_NO_INDEX"},
		Pinned: func(d Deps) bool {
			lines := slices.Clone(d.Packages)
			for line := range strings.Lines(d.File) {
				if line = strings.TrimSpace(uncommented(line)); line != "" && !strings.HasPrefix(line, "--") {
					lines = append(lines, line)
				}
			}
			return exact(lines)
		},
		Plan: func(r Request) (Plan, error) {
			install := Command{"python3|python", "-m", "pip", "install", "--no-cache-dir", "--no-input", "-r", "requirements.txt", "--"}
			return Plan{
				Files: map[string]string{"requirements.txt": r.File + "\n"},
				Env:   []string{"PIP_ROOT_USER_ACTION=ignore", "PIP_PROGRESS_BAR=off", "PIP_RETRIES=2"},
				Steps: []Command{append(install, r.Packages...)},
			}, nil
		},
	}
}

// NodeModules is where both require and import find packages, from any directory.
const NodeModules = "/node_modules"

// npm cannot install into the root directory, so NodeModules is a link.
const npmPrepare = `mkdir -p ` + DepsDir + ` && cp package.json ` + DepsDir + ` && ln -sfn ` + DepsDir + NodeModules + ` ` + NodeModules

func npm() *Installer {
	exact := matching(`.@\d+\.\d+\.\d+([-+][\w.-]+)?$`)
	type manifest struct {
		Dependencies    map[string]string `json:"dependencies"`
		DevDependencies map[string]string `json:"devDependencies"`
	}
	return &Installer{
		Name: "npm", FileName: "package.json", Mirrors: []string{"npm"},
		Variables: []string{"NPM_CONFIG_REGISTRY", "npm_config_registry"},
		Pinned: func(d Deps) bool {
			var m manifest
			_ = json.Unmarshal([]byte(d.File), &m) // Plan reports a bad file
			names := slices.Clone(d.Packages)
			for _, set := range []map[string]string{m.Dependencies, m.DevDependencies} {
				for name, version := range maps.All(set) {
					names = append(names, name+"@"+version)
				}
			}
			return exact(names)
		},
		Plan: func(r Request) (Plan, error) {
			if r.File == "" {
				r.File = "{}"
			}
			if err := json.Unmarshal([]byte(r.File), &manifest{}); err != nil {
				return Plan{}, fmt.Errorf("the dependency file is not a valid package.json: %w", err)
			}
			// npm removes what it is not asked for, so the operator's packages are named again.
			install := Command{"npm", "install", "--prefix", DepsDir, "--no-audit", "--no-fund", "--no-update-notifier",
				"--no-package-lock", "--fetch-retries=1", "--fetch-retry-mintimeout=100", "--fetch-retry-maxtimeout=100", "--"}
			return Plan{
				Files: map[string]string{"package.json": r.File},
				Steps: []Command{shell(npmPrepare), slices.Concat(install, r.Base, r.Packages)},
			}, nil
		},
	}
}

func gem() *Installer {
	exact := matching(`:=?\d[\w.]*$`)
	return &Installer{
		Name: "gem", Mirrors: []string{"gem"},
		Pinned: func(d Deps) bool { return exact(d.Packages) },
		Plan: func(r Request) (Plan, error) {
			install := Command{"gem", "install", "--no-document"}
			if source := r.Mirror("gem"); source != "" {
				install = append(install, "--clear-sources", "--source", source)
			}
			return Plan{Steps: []Command{append(install, r.Packages...)}}, nil
		},
	}
}

func system() *Installer {
	exact := matching(`[^<>~]=\d`)
	return &Installer{
		Name: "system", Mirrors: []string{"apk", "apt"}, Privileged: true,
		Pinned: func(d Deps) bool { return exact(d.Packages) },
		Plan: func(r Request) (Plan, error) {
			if _, err := fs.Stat(r.Image, "etc/apk"); err == nil {
				return apk(r)
			}
			if _, err := fs.Stat(r.Image, "etc/apt"); err == nil {
				return apt(r)
			}
			return Plan{}, errors.New("the image has neither apk nor apt to install packages with")
		},
	}
}

func apk(r Request) (Plan, error) {
	files, err := mirrored(r.Image, r.Mirror("apk"), "alpine", "etc/apk/repositories")
	add := Command{"apk", "add", "--no-cache", "--no-progress", "--repositories-file", "/workspace/etc/apk/repositories", "--"}
	return Plan{Files: files, Steps: []Command{append(add, r.Packages...)}}, err
}

// The lists and archives stay in /tmp, out of the layer.
const aptConfig = `Dir::Etc::SourceList "/workspace/etc/apt/sources.list";
Dir::Etc::SourceParts "/workspace/etc/apt/sources.list.d";
Dir::State::Lists "/tmp/lists";
Dir::Cache "/tmp/cache";
APT::Sandbox::User "root";
Acquire::Languages "none";
Acquire::Retries "1";
Acquire::https::CaInfo "%s";
Dpkg::Use-Pty "false";
Dpkg::Options { "--force-unsafe-io"; };
`

func apt(r Request) (Plan, error) {
	files, err := mirrored(r.Image, r.Mirror("apt"), "debian|ubuntu-ports|ubuntu", "etc/apt/sources.list", "etc/apt/sources.list.d/*")
	if err != nil {
		return Plan{}, err
	}
	update := Command{"apt-get", "update", "-q", "-o", "APT::Update::Error-Mode=any"}
	if r.Mirror("apt") != "" { // the image's other archives, such as Debian's for security, may be out of reach
		update = shell("apt-get update -q || true")
	}
	files["apt.conf"] = fmt.Sprintf(aptConfig, r.CABundle)
	return Plan{
		Files: files,
		Env:   []string{"APT_CONFIG=/workspace/apt.conf", "DEBIAN_FRONTEND=noninteractive"},
		Steps: []Command{
			{"mkdir", "-p", "/tmp/lists/partial", "/tmp/cache/archives/partial", "etc/apt/sources.list.d"},
			update,
			append(Command{"apt-get", "install", "-qy", "--no-install-recommends", "--"}, r.Packages...),
		},
	}, nil
}

const maxSourceLists = 64

// mirrored copies an image's lists of repositories, with the distribution's own archive replaced by the mirror.
func mirrored(image fs.FS, mirror, archives string, patterns ...string) (map[string]string, error) {
	archive := regexp.MustCompile(`https?://[^/\s]+/(` + archives + `)(/|\s|$)`)
	files := map[string]string{}
	for _, pattern := range patterns {
		// The image may be a caller's. Opening a FIFO there would never return.
		if info, err := fs.Stat(image, path.Dir(pattern)); err != nil || !info.IsDir() {
			continue
		}
		names, err := fs.Glob(image, pattern)
		if err != nil {
			return nil, err
		}
		if len(names) > maxSourceLists {
			return nil, fmt.Errorf("the image has more than %d files in /%s", maxSourceLists, path.Dir(pattern))
		}
		for _, name := range names {
			if info, err := fs.Stat(image, name); err != nil || !info.Mode().IsRegular() || info.Size() > MaxDepsBytes {
				continue
			}
			text, err := fs.ReadFile(image, name)
			if err != nil {
				return nil, fmt.Errorf("read the image's %s: %w", path.Base(name), err)
			}
			if mirror != "" {
				text = archive.ReplaceAll(text, []byte(strings.ReplaceAll(strings.TrimSuffix(mirror, "/"), "$", "$$")+"${2}"))
			}
			files[name] = string(text)
		}
	}
	return files, nil
}
