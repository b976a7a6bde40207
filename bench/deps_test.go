//go:build bench

package bench

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

// useAnswers needs the index's package.
const useAnswers = "import answers\nprint(answers.value)"

// startIndex serves a pip index that has a package of any name. Each holds the module "answers".
func startIndex(t *testing.T) string {
	mux := http.NewServeMux()
	mux.HandleFunc("/simple/{name}/", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/html")
		fmt.Fprintf(w, `<a href="../../wheels/%[1]s/%[1]s-1.0-py3-none-any.whl">wheel</a>`, r.PathValue("name"))
	})
	mux.HandleFunc("/wheels/{name}/", func(w http.ResponseWriter, r *http.Request) {
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(wheel(r.PathValue("name"))))
	})
	index := httptest.NewServer(mux)
	t.Cleanup(index.Close)
	return index.URL + "/simple/"
}

// wheel is about the size of a small library: 50 modules, and 10,000 lines.
func wheel(name string) []byte {
	files := map[string]string{"answers/__init__.py": "value = 42\n"}
	for i := range 50 {
		files[fmt.Sprintf("answers/part%d.py", i)] = strings.Repeat("def double(numbers):\n    return [2 * n for n in numbers]\n", 100)
	}
	return sandboxtest.Wheel(name, "1.0", files)
}

func newPackage() string { return "p" + strings.ToLower(rand.Text()) }

// installing runs a job whose packages must, or must not, come from the cache.
func installing(srv *sandboxtest.Server, code, name string, cached bool) (string, error) {
	reply, err := post(srv, "", sandboxtest.Request{Language: "python", Code: code, Deps: []string{name + "==1.0"}})
	if err == nil && (reply.Install == nil || reply.Install.Cached != cached) {
		err = fmt.Errorf("install is %+v, want cached %v", reply.Install, cached)
	}
	return reply.Stdout, err
}

// barePip installs a new package into dir, and runs a program that uses it.
func barePip(t *testing.T, index, dir string) side {
	python := bare(t, "python", dir)
	return side{
		name: "pip, then Python, with no sandbox",
		before: func() error {
			return errors.Join(os.RemoveAll(dir), os.Mkdir(dir, 0o755))
		},
		run: func(int) (string, error) {
			if _, err := output(python.command([]string{"python3", "-m", "pip", "install", "--no-cache-dir", "--no-input",
				"--disable-pip-version-check", "--index-url", index, "--target", dir, newPackage() + "==1.0"})); err != nil {
				return "", err
			}
			return output(python.command([]string{"python3", "-c", useAnswers}))
		},
	}
}

func TestFirstInstall(t *testing.T) {
	index := startIndex(t)
	srv := install(t, "mirrors: {pip: '"+index+"'}", "python").Serve()
	compare(t, row{
		section: cold, work: "`/v1/run` with a first pip install", samples: 12, pause: 100 * time.Millisecond, want: answer, target: atMost(1.2),
		ours: side{run: func(int) (string, error) { return installing(srv, useAnswers, newPackage(), false) }},
		peer: barePip(t, index, t.TempDir()),
	})
}

func TestCachedDeps(t *testing.T) {
	srv, name := install(t, "mirrors: {pip: '"+startIndex(t)+"'}", "python").Serve(), newPackage()
	expect(t, side{run: func(int) (string, error) { return installing(srv, useAnswers, name, false) }}, answer)
	compare(t, row{
		section: warm, work: "`/v1/run` of a Python print with cached dependencies", samples: 21, pause: 100 * time.Millisecond,
		ours: side{run: func(int) (string, error) { return installing(srv, pythonPrint.Code, name, true) }},
		peer: posting(srv, "", pythonPrint).named("ours, with none"), want: answer, target: addsAtMost(2 * time.Millisecond),
	})
}
