package config

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/text/encoding/unicode"

	"github.com/sandboxd/sandboxd/internal/language"
)

func save(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "c.yaml")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func mustLoad(t *testing.T, src Sources) *Config {
	t.Helper()
	c, warnings, err := Load(src)
	if err != nil || len(warnings) > 0 {
		t.Fatalf("Load: %v, warnings %q", err, warnings)
	}
	return c
}

func TestDefaults(t *testing.T) {
	c := mustLoad(t, Sources{})
	if diff := cmp.Diff(Default(), c); diff != "" {
		t.Errorf("loading nothing differs from Default:\n%s", diff)
	}
	if c.Memory != 512<<20 || c.CPUs != 1 || c.PidsLimit != 256 || c.Network != "none" || c.Retention != 7*24*time.Hour ||
		c.AllowAnonymous || len(c.Insecure) > 0 || c.MaxConcurrency < 4 || c.TotalMemory <= 0 || c.TotalPids <= 0 {
		t.Errorf("defaults = %+v", c)
	}
}

func TestDefaultCapacityHoldsThePollersConcurrency(t *testing.T) {
	if got := mustLoad(t, Sources{Environ: []string{"SANDBOXD_CONCURRENCY=5000"}}).MaxConcurrency; got != 5000 {
		t.Errorf("max_concurrency = %d, want 5000", got)
	}
}

func TestNamesAreUnique(t *testing.T) {
	seen := map[string]bool{}
	for _, s := range Settings() {
		for _, name := range []string{fold(s.Key), s.Variable} {
			if seen[name] {
				t.Errorf("%s names two settings", name)
			}
			seen[name] = true
		}
	}
}

func TestFlagBeatsVariableBeatsFile(t *testing.T) {
	c := mustLoad(t, Sources{
		File: save(t, "memory: 1g\ncpus: 2\npids_limit: 10\ndata_dir: /file\ntags: [file]\n"+
			"mirrors: {pip: 'http://file/pip', npm: 'http://file/npm', go: 'http://file/go'}"),
		Environ: []string{"CODE_MEMORY=2g", "CODE_CPUS=3", "CODE_PIDS_LIMIT=", "RUNBOX_ROOT=/variable", "RUNBOX_PIP_INDEX=http://variable/pip"},
		Flags:   map[string][]string{"memory": {"4g", "3g"}, "tags": {"a,b", "c"}, "mirrors": {"npm=http://flag/npm"}},
	})
	want := Default()
	want.Memory, want.CPUs, want.PidsLimit, want.DataDir, want.Tags = 3<<30, 3, 10, "/variable", []string{"a", "b", "c"}
	want.Mirrors = map[string]string{"pip": "http://variable/pip", "npm": "http://flag/npm", "go": "http://file/go"}
	want.MaxConcurrency, want.Concurrency = c.MaxConcurrency, c.Concurrency
	if diff := cmp.Diff(want, c); diff != "" {
		t.Error(diff)
	}
}

const runnerFile = `url: https://platform.example.com
token: 0123
concurrency: 3
tags: gpu, linux
description: Zoë's runner
task_timeout: 600
pull_policy: never
memory: 256m
cpus: 0.5
user: 1000:1000
upload_artifacts: false
docker_host: unix:///var/run/docker.sock
images:
  python: python:3.13
packages:
  python:
    - pydantic>=2,<3
`

func TestFilesAsPeopleSaveThem(t *testing.T) {
	want := Default()
	want.URL, want.Token, want.Concurrency, want.Tags = "https://platform.example.com", "0123", 3, []string{"gpu", "linux"}
	want.Description, want.TaskTimeout, want.PullPolicy = "Zoë's runner", 10*time.Minute, "never"
	want.Memory, want.CPUs, want.User, want.UploadArtifacts = 256<<20, 0.5, "1000:1000", false
	want.DockerHost, want.Images = "unix:///var/run/docker.sock", map[string]string{"python": "python:3.13"}
	want.Packages = map[string][]string{"python": {"pydantic>=2,<3"}}

	utf16 := func(order unicode.Endianness) string {
		text, err := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(runnerFile)
		if err != nil {
			t.Fatal(err)
		}
		return text
	}
	replace := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(runnerFile) }
	for name, text := range map[string]string{
		"clean":          runnerFile,
		"CRLF":           replace("\n", "\r\n"),
		"BOM":            "\ufeff" + runnerFile,
		"UTF-16LE":       utf16(unicode.LittleEndian),
		"UTF-16BE":       utf16(unicode.BigEndian),
		"comments":       "# runner\n---\n" + replace("\n", "  # why\n\n") + "---\n",
		"quoted numbers": replace(": 3\n", ": \"3\"\n", "0.5", "'0.5'", "600", `"600"`, "false", `"false"`),
		"letter case":    replace("memory: 256m", "Memory: 256M", "pull_policy: never", "pullPolicy: NEVER", "  python:", "  Python:", "false", "No"),
		"hyphens":        replace("task_timeout", "task-timeout"),
		"list":           replace("gpu, linux", "\n  - gpu\n  - linux"),
		"empty values":   runnerFile + "mirrors:\nnetwork: ''\npids_limit: ~\n",
	} {
		t.Run(name, func(t *testing.T) {
			got := mustLoad(t, Sources{File: save(t, text)})
			got.MaxConcurrency = want.MaxConcurrency
			if diff := cmp.Diff(want, got); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestMistakesAreNamed(t *testing.T) {
	for text, want := range map[string]string{
		"cpus: 1\nmemroy: 1g":         `c.yaml:2: unknown key "memroy": did you mean memory?`,
		"CODE_MEMORY: 1g":             "did you mean memory?",
		"colour: red":                 `unknown key "colour"`,
		"memory: 1g\nMemory: 2g":      "c.yaml:2: memory is given twice, first on line 1",
		"images: {go: a, Go: b}":      `"go" is given twice`,
		"memory: 512":                 `memory: bad value "512": want at least 6MiB`,
		"memory: 0":                   "0 does not mean no limit",
		"memory: [1g]":                "want a single value",
		"cpus: 0":                     "cpus: bad value",
		"cpus: NaN":                   "cpus: bad value",
		"cpus: 1,5":                   `cpus: bad value "1,5"`,
		"pids_limit: -1":              "pids_limit: bad value",
		"task_timeout: 0":             "want a time above zero",
		"network: host":               "want one of none, bridge",
		"insecure: true":              "want one of no-cgroups, single-uid",
		"mirrors: {pypi: 'http://a'}": "want one of pip, npm",
		"uid_min: 9\nuid_max: 8":      "uid_min (9) is above uid_max (8)",
		"languages: {a: {rnu: b}}":    `languages: "a": "rnu": unknown key: want one of aliases`,
		"images:\n\u00a0 go: a":       "line 2: replace the no-break space",
		"tls_cert: /a":                "must be given together",
		"max_stdout_bytes: 204.800":   "no fraction",
		"egress_only: []":             "would allow everything",
		"allowed_images: [' ']":       "would allow everything",
		"api_key: ${API_KEY}":         "variables are not expanded",
		"token: $RUNNER_TOKEN":        "variables are not expanded",
		"data_dir: $HOME/sandboxd":    "variables are not expanded",
		"cpus: 1\ntags: [a, “gpu”]":   "line 2: replace the curly quotes",
		"memory=1g":                   `want lines of "key: value"`,
		"images:\n\tgo: a":            "not tabs",
		"description: Zo\xeb\n":       "save the file as UTF-8",
		"cpus: 1\n---\ncpus: 2":       "a second YAML document",
		strings.Repeat("#", 2<<20):    "larger than 1 MiB",
	} {
		if _, _, err := Load(Sources{File: save(t, text)}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40q: error %v, want %q", text, err, want)
		}
	}
}

func TestWhatOnlyResemblesAMistakeIsTaken(t *testing.T) {
	c := mustLoad(t, Sources{
		File:  save(t, "token: $2b$x{y}\ndescription: '“fast”'\negress_only: [a.example]\nallowed_images: [a/*]"),
		Flags: map[string][]string{"egress-only": {"[]"}},
	})
	if c.Token != "$2b$x{y}" || c.Description != "“fast”" || len(c.EgressOnly) != 0 || len(c.AllowedImages) != 1 {
		t.Errorf("settings = %+v", c)
	}
}

func TestEveryMistakeIsReportedAtOnce(t *testing.T) {
	_, _, err := Load(Sources{File: "/no/such.yaml", Environ: []string{"CODE_CPUS=many"}, Flags: map[string][]string{"pids-limit": {"0"}}})
	for _, want := range []string{"/no/such.yaml: no such file", `CODE_CPUS: bad value "many"`, `--pids-limit: bad value "0"`} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("error %v, want %q", err, want)
		}
	}
}

func TestForeignKeysOnlyWarn(t *testing.T) {
	_, warnings, err := Load(Sources{File: save(t, "log_level: debug\nname: a\ntimeout: 3"), ForeignKeys: true})
	if err != nil || len(warnings) != 3 || !strings.Contains(warnings[0], "log_level") {
		t.Errorf("warnings %q, error %v", warnings, err)
	}
	for _, key := range []string{"tokne", "tag", "pid_limit", "concurency", "netwrok"} {
		if _, _, err := Load(Sources{File: save(t, key+": 1"), ForeignKeys: true}); err == nil {
			t.Errorf("the misspelt key %s is no error", key)
		}
	}
}

func TestGuessedVariableWarns(t *testing.T) {
	_, warnings, _ := Load(Sources{Environ: []string{"SANDBOXD_MEMORY=1g", "SANDBOXD_CONFIG=a", "RUNBOX_URL=http://a"}})
	if diff := cmp.Diff([]string{"SANDBOXD_MEMORY is not a setting: did you mean CODE_MEMORY?"}, warnings); diff != "" {
		t.Error(diff)
	}
}

func TestSecretsAreNeverRepeated(t *testing.T) {
	for _, text := range []string{
		"token: *s3cret", "token: !s3cret", "api_key: &s3cret", "token: [s3cret]", `api_key: "s3cret\n2"`, "token:s3cret",
		"token=s3cret: x", "token: s3cret\ntoken: s3cret", "url: ftp://u:s3cret@host", "pip_index: https://u:s3cret%@host",
		"mirrors: {pip: 'u:s3cret@host'}", "mirrors: https://u:s3cret@host?a=b", "mirrors: {'https://u:s3cret@host': pip}",
		"memory: 1g\n  token=s3cret",
	} {
		if _, _, err := Load(Sources{File: save(t, text)}); err == nil || strings.Contains(err.Error(), "s3cret") {
			t.Errorf("%q: error %v", text, err)
		}
	}
}

func TestRegistryMirrorForms(t *testing.T) {
	for text, want := range map[string]map[string][]string{
		"[a.example, b.example]": {"docker.io": {"a.example", "b.example"}},
		"a.example":              {"docker.io": {"a.example"}},
		"{ghcr.io: a.example}":   {"ghcr.io": {"a.example"}},
	} {
		for _, src := range []Sources{{File: save(t, "registry_mirrors: "+text)}, {Environ: []string{"SANDBOXD_REGISTRY_MIRRORS=" + text}}} {
			if diff := cmp.Diff(want, mustLoad(t, src).RegistryMirrors); diff != "" {
				t.Errorf("%s:\n%s", text, diff)
			}
		}
	}
}

func TestLanguageDefinition(t *testing.T) {
	c := mustLoad(t, Sources{File: save(t, "languages:\n  Perl: {Image: 'perl:5', file: main.pl, run: [perl, '{file}'], warm-up: ['true'], env: {Mixed: 1}}")})
	want := language.Definition{
		Image: "perl:5", File: "main.pl", Run: language.Command{"perl", "{file}"}, WarmUp: language.Command{"true"}, Env: map[string]string{"Mixed": "1"},
	}
	if diff := cmp.Diff(want, c.Languages["perl"]); diff != "" {
		t.Error(diff)
	}
}

func FuzzLoad(f *testing.F) {
	for _, seed := range []string{runnerFile, "a: &a [*a]\ntags: *a", "? [a]\n: b", "languages: {a: {run: [b]}}", "tags: '{'"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		c, _, err := Load(Sources{File: save(t, text), ForeignKeys: true})
		if err == nil && (c.Memory < minMemory || c.CPUs <= 0 || c.PidsLimit <= 0 || c.TaskTimeout <= 0) {
			t.Fatalf("%q loads without a limit: %+v", text, c)
		}
	})
}
