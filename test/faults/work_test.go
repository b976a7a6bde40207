package faults

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"

	it "github.com/sandboxd/sandboxd/internal/imagefs/imagetest"
	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

// work is something for a fault to interrupt. It checks its own result, and can be done again.
type work func(ctx context.Context) error

// workload prepares a rig, and returns what makes a piece of work that the server has not seen before.
type workload func(r *rig) func(n int) work

var workloads = []struct {
	name    string
	prepare workload
}{{"pull", pulls}, {"install", installs}, {"upload", uploads}, {"run", runs}}

// newImage returns an image with many files of its own, and a job that prints want if they are all whole.
func newImage(base [][]byte, n int) (image it.Image, job request, want string) {
	var entries []it.Entry
	all := sha256.New()
	for i, noise := 0, it.Noise(8<<10); i < 400; i++ {
		entries = append(entries, it.File(fmt.Sprintf("data/%03d", i), fmt.Sprint(n, i, noise)))
		_, _ = io.WriteString(all, entries[i].Content)
	}
	entries = append(entries, it.File("etc/passwd", "app:x:1000:1000::/:/bin/sh\n"))
	return it.New(append(base[:len(base):len(base)], it.Tar(entries...))...), shell("cat /data/* | sha256sum"), fmt.Sprintf("%x  -\n", all.Sum(nil))
}

func (r *rig) shellLayers() [][]byte { return it.Tars(r.t, sandboxtest.Image(r.t, "shell")) }

func pulls(r *rig) func(int) work {
	registry, base := it.NewRegistry(r.t), r.shellLayers()
	return func(n int) work {
		image, job, want := newImage(base, n)
		job.Image = registry.Add(fmt.Sprint("app:", n), image)
		return func(ctx context.Context) error { return r.prints(ctx, "", job, want) }
	}
}

// index is a package index for pip. A registry serves any path, and can be made to misbehave.
type index struct{ *it.Registry }

func (r *rig) withIndex() index {
	x := index{it.NewRegistry(r.withPython().t)}
	r.env.Vars = append(r.env.Vars, "RUNBOX_PIP_INDEX=http://"+x.Host+"/simple")
	return x
}

const wheelModules = 100

// add publishes a package. It returns the wheel's path and content, and a job that prints want if it is installed whole.
func (x index) add(n int) (path string, wheel []byte, job request, want string) {
	name := fmt.Sprint("package", n)
	files := map[string]string{}
	for i := range wheelModules {
		files[fmt.Sprintf("%s/m%d.py", name, i)] = fmt.Sprintln("value =", n)
	}
	path, wheel = "/"+name+"-1.0-py3-none-any.whl", sandboxtest.Wheel(name, "1.0", files)
	x.Set(path, wheel)
	x.Set("/simple/"+name+"/", fmt.Appendf(nil, `<!DOCTYPE html><html><a href="%s#sha256=%x">wheel</a></html>`, path, sha256.Sum256(wheel)))
	job = python(fmt.Sprintf("import importlib\nprint(sum(importlib.import_module(f'%s.m{i}').value for i in range(%d)))", name, wheelModules))
	job.Deps = []string{name + "==1.0"}
	return path, wheel, job, fmt.Sprintln(n * wheelModules)
}

func installs(r *rig) func(int) work {
	x := r.withIndex()
	return func(n int) work {
		_, _, job, want := x.add(n)
		return func(ctx context.Context) error { return r.prints(ctx, "", job, want) }
	}
}

// uploads has several identities each add files, and replace one again and again.
func uploads(r *rig) func(int) work {
	return func(n int) work {
		return together(3, func(i int) work {
			replaced := file{fmt.Sprint("uploader-", n, "-", i), "replaced"}
			var versions []string // the last that was acknowledged, and one that may have arrived since
			return func(ctx context.Context) error {
				if len(versions) > 0 {
					if err := r.holds(ctx, replaced, versions...); err != nil {
						return err
					}
				}
				for step := range 5 {
					content := strings.Repeat(fmt.Sprintf("%3d%5d", step, n), mib/8)
					if err := r.upload(ctx, file{replaced.identity, fmt.Sprint(step)}, content[:4096]); err != nil {
						return err
					}
					if len(versions) > 0 {
						versions = append(versions, content)
					}
					if _, err := r.succeed(ctx, r.uploadRequest(replaced, content)); err != nil {
						return err
					}
					versions = []string{content}
				}
				return nil
			}
		})
	}
}

// runs starts sandboxes of each kind, whose commands have children and write to every place that they can.
func runs(r *rig) func(int) work {
	const busy = "for i in 1 2 3; do setsid sleep 1000 & done; echo a | tee /tmp/a /var/tmp/a /dev/shm/a; sleep 0.02"
	networked := shell(busy)
	networked.Network = "bridge"
	return func(n int) work {
		return together(3, func(i int) work {
			return func(ctx context.Context) (err error) {
				for step := 0; step < 3 && err == nil; step++ {
					if i < 2 {
						err = r.prints(ctx, "", []request{shell(busy), networked}[i], "a\n")
						continue
					}
					made := file{fmt.Sprint("runner-", n), sandboxtest.Identity(r.t)}
					if err = r.prints(ctx, made.identity, request{Command: busy + "; echo made >files/" + made.name}, "a\n"); err == nil {
						r.acknowledge(made, "made\n")
					}
				}
				return err
			}
		})
	}
}

// together is work that does several at once. It is cut short only if none of them failed in another way.
func together(count int, part func(i int) work) work {
	parts := make([]work, count)
	for i := range parts {
		parts[i] = part(i)
	}
	return func(ctx context.Context) error {
		var group sync.WaitGroup
		errs := make([]error, count)
		for i, do := range parts {
			group.Go(func() { errs[i] = do(ctx) })
		}
		group.Wait()
		for _, err := range errs {
			if err != nil && !errors.Is(err, errCut) {
				return err
			}
		}
		return errors.Join(errs...)
	}
}
